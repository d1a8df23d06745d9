"""The `cudnn_intervals` engine, on the frontend's experimental `cudnn.flex_attention`."""
