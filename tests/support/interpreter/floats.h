// Roundings and small float types, on their bits.
#include <bit>
#include <cmath>
#include <cstdint>

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s32 = int32_t;
using s64 = int64_t;
using f32 = float;

inline f32 toward_zero(double exact) {
  f32 near = exact;
  return std::fabs(near) > std::fabs(exact) ? std::nextafterf(near, 0) : near;
}

inline f32 downward(long double exact) {
  f32 near = exact;
  return near > exact ? std::nextafterf(near, -INFINITY) : near;
}

inline f32 from_f16(u16 bits) { return std::bit_cast<_Float16>(bits); }
inline u32 to_f16(f32 value) { return std::bit_cast<u16>(_Float16(value)); }
inline f32 from_bf16(u32 bits) { return std::bit_cast<f32>(bits << 16); }

inline u32 to_bf16(f32 value) {
  u32 bits = std::bit_cast<u32>(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// An inexact float32 is made odd, so that rounding it again is like rounding once.
inline u32 fma_bf16(u32 a, u32 b, u32 c) {
  double exact = double(from_bf16(a)) * from_bf16(b) + from_bf16(c);
  f32 near = exact;
  if (near == exact || !std::isfinite(near)) return to_bf16(near);
  return to_bf16(std::bit_cast<f32>(std::bit_cast<u32>(toward_zero(exact)) | 1));
}

inline f32 from_e4m3(u32 bits) {
  u32 size = bits & 127;
  f32 value = size < 8 ? size / 512.f : std::bit_cast<f32>((size + (120 << 3)) << 20);
  return size == 127 ? NAN : bits & 128 ? -value : value;
}

inline u32 to_e4m3(f32 value) {
  if (std::isnan(value)) return 127;
  f32 size = std::fmin(std::fabs(value), 448.f);
  int power = size < 1 / 64.f ? -6 : std::ilogb(size);
  return std::signbit(value) << 7 | (8 * (power + 6) + int(std::rint(std::ldexp(size, 3 - power))));
}
