// What one build of the kernel is for. The compiler's command line chooses.
#pragma once

using Real = VARIANT_REAL;                   // the accumulation type, float or double
constexpr int TERMS = VARIANT_TERMS;         // of each jet: 1, 2 or 4
constexpr bool PULLBACK = VARIANT_PULLBACK;  // computes gradients, rather than out and lse
constexpr int LAST = TERMS - 1;

// Products take their operands in bfloat16: see couples.h.
#if defined(VARIANT_COUPLES)
constexpr bool COUPLES = true;
#else
constexpr bool COUPLES = false;
#endif

#if defined(VARIANT_VECTOR_BYTES)
constexpr int VECTOR_BYTES = VARIANT_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX2__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int VECTOR_REGISTERS = 32;
#else
constexpr int VECTOR_REGISTERS = 16;
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // for a lambda
#define NEVER_INLINE inline __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")
#define IN_TWOS _Pragma("GCC unroll 2")  // further unrolled, a product's sums leave their registers
