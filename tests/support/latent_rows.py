"""DeepSeek's FP8 rows of a latent cache."""

import torch

from cudnn_attn.kernels.latent_rows import widened_rows


def deepseek_rows(rows):
    """From bf16 `(n, 576)`. The scales are powers of 2, so what has e4m3's digits stays exact."""
    groups = rows[:, :512].float().unflatten(1, (4, 128))
    scales = (groups.abs().amax(2) / 448).log2().ceil().exp2()
    latent = (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
    return torch.cat([x.view(torch.uint8) for x in (latent, scales, rows[:, 512:])], 1)


def check_widened_rows(device):
    rows = torch.randn(50, 576).bfloat16()
    sizes = 2.0 ** torch.randint(-9, 9, (50, 4)).repeat_interleave(128, 1)
    rows[:, :512] = rows[:, :512].to(torch.float8_e4m3fn).float() * sizes
    lists, lengths = torch.randint(50, (3, 32)).int(), torch.tensor([21, 0, 9]).int()
    is_used = torch.arange(21) < lengths[:, None]
    lists[:, :21][~is_used] = -1
    got = widened_rows(deepseek_rows(rows).to(device), lists.to(device)[:, :21], lengths.to(device))
    assert torch.equal(got.cpu()[is_used], rows[lists[:, :21][is_used]])
