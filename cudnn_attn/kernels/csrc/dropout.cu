// Which attention weights dropout keeps, on the engines that hold a tile of them in memory.

#include "draws.cuh"

struct Keep {
  bool *kept;                                  // (batch, heads, rows, keys)
  const i64 *sequence, *position, *first_key;  // (batch, rows)
  i64 heads, rows, keys;
  DropoutParams dropout;
};

// A CTA for each row of each head.
extern "C" __global__ void __launch_bounds__(THREADS) keep_weights(const Keep p) {
  const i64 line = blockIdx.x, head = line / p.rows % p.heads;
  const i64 row = line / p.rows / p.heads * p.rows + line % p.rows;
  const Draws draws(p.dropout, p.sequence[row]);
  for (i64 column = threadIdx.x; column < p.keys; column += THREADS) {
    const unsigned query = p.position[row], key = p.first_key[row] + column;
    const uint2 four = draws.of(head, query & ~8, key & ~1);
    const unsigned kept = below_threshold(p.dropout, query & 8 ? four.y : four.x) ^ p.dropout.flip;
    p.kept[line * p.keys + column] = kept >> key % 2 * 16 & 1;
  }
}
