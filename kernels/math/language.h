/* Lets one piece of C serve the host, the CPU engine and the GPU. NVRTC has no standard headers. */
#ifndef MATH_LANGUAGE_H
#define MATH_LANGUAGE_H

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#ifdef __CUDACC_RTC__
#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define ALIGNED(bytes) __align__(bytes)
#define STATIC_ASSERT(condition, message) static_assert(condition, message)
#else
#define INLINE static inline
#define UNROLL
#define NO_UNROLL
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define STATIC_ASSERT(condition, message) _Static_assert(condition, message)
#endif

/* Moves in one access. */
typedef struct ALIGNED(16) {
    float values[4];
} FourFloats;

#define LOG2_E 1.4426950408889634f
#define LN_2 0.6931471805599453f
#define LOWEST_FLOAT (-3.402823466e38f)

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }
INLINE int clamp_int(int x, int low, int high) { return min_int(max_int(x, low), high); }

#define LARGEST_F16 65504.0f

/* Keeps a NaN. */
INLINE float saturate_f16(float x) { return x > LARGEST_F16 ? LARGEST_F16 : x < -LARGEST_F16 ? -LARGEST_F16 : x; }

/* For a count that is not negative. */
INLINE int divide_up(int count, int step) { return (int)(((u32)count + (u32)step - 1) / (u32)step); }

#endif
