// Multiply-adds on registers alone, in enough separate sums to hide their latency.
#include "couples.h"

// Returns the number of operations. With a factor of zero, which the compiler cannot know, no sum
// overflows.
extern "C" __attribute__((visibility("default"))) double multiply_add(int steps, float factor) {
  constexpr int SUMS = min(VECTOR_REGISTERS - 2, 16);
  const Vector factors = splat(factor);
  Vector sums[SUMS];
  UNROLLED for (int i = 0; i < SUMS; i++) sums[i] = splat(Real(i + 1));
  for (int step = 0; step < steps; step++) {
    UNROLLED for (int i = 0; i < SUMS; i++) add_product(sums[i], sums[i], factors);
  }
  [[maybe_unused]] volatile Vector kept;
  UNROLLED for (int i = 0; i < SUMS; i++) kept = sums[i];
  return 2.0 * steps * SUMS * LANES * (COUPLES ? 2 : 1);
}
