// What each instruction does to a warp. An address is two operands: a register and an offset.
#include <algorithm>
#include <type_traits>

constexpr int LANES = 32;
constexpr u32 ALL = ~0u;
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

struct Step {
  u64* operands[14];  // each with a value for every lane
  u32 lanes;
  Copies* copies;

  template <class T>
  T get(int i, int lane) const {
    if constexpr (std::is_same_v<T, f32>) return std::bit_cast<f32>(u32(operands[i][lane]));
    else return T(operands[i][lane]);
  }
  template <class T>
  void set(int i, int lane, T value) const {
    if constexpr (std::is_same_v<T, f32>) operands[i][lane] = std::bit_cast<u32>(value);
    else operands[i][lane] = std::conditional_t<sizeof(T) == 8, u64, u32>(value);
  }
};

struct Meaning {
  void (*run)(const Step&);
  bool together;  // it waits for all of the warp's lanes
};
inline std::map<std::string, Meaning> meanings;
inline void** parameters;

#define IN(T, i) step.get<T>(i, lane)
#define AT(i) (IN(u64, i) + IN(u64, i + 1))
#define OUT(i, ...) step.set(i, lane, __VA_ARGS__)
#define WARP(name, ...) meanings[name] = {[](const Step& step) { __VA_ARGS__; }, true}
#define LANE(name, ...)                                                        \
  meanings[name] = {[](const Step& given) {                                    \
    const Step step = given;                                                   \
    if (step.lanes == ALL) EACH_LANE { __VA_ARGS__; }                          \
    else EACH_LANE if (step.lanes >> lane & 1) { __VA_ARGS__; }                \
  }, false}
// A value of the operands a, b and c, which have type T.
#define VALUE(name, T, ...) \
  LANE(name, T a = IN(T, 1), b = IN(T, 2), c = IN(T, 3); OUT(0, __VA_ARGS__))

template <class T>
void define_comparisons(std::string type) {
  VALUE("setp.eq" + type, T, a == b);
  VALUE("setp.ne" + type, T, a < b || a > b);
  VALUE("setp.lt" + type, T, a < b);
  VALUE("setp.le" + type, T, a <= b);
  VALUE("setp.gt" + type, T, a > b);
  VALUE("setp.ge" + type, T, a >= b);
  VALUE("selp" + type, T, IN(bool, 3) ? a : b);
  VALUE("mov" + type, T, a);
}

template <class T>
void define_integers(std::string type) {
  constexpr u32 bits = 8 * sizeof(T);
  define_comparisons<T>(type);
  VALUE("add" + type, T, T(a + b));
  VALUE("sub" + type, T, T(a - b));
  VALUE("neg" + type, T, T(-a));
  VALUE("abs" + type, T, T(a < 0 ? -a : a));
  VALUE("mul.lo" + type, T, T(a * b));
  VALUE("mad.lo" + type, T, T(a * b + c));
  VALUE("mul.wide" + type, T, s64(a) * b);
  VALUE("mad.wide" + type, T, s64(a) * b + IN(s64, 3));
  VALUE("mul.hi" + type, T, T(__int128(a) * b >> bits));
  VALUE("div" + type, T, T(b ? a / b : -1));
  VALUE("rem" + type, T, T(b ? a % b : -1));
  VALUE("min" + type, T, std::min(a, b));
  VALUE("max" + type, T, std::max(a, b));
  VALUE("and" + type, T, T(a & b));
  VALUE("or" + type, T, T(a | b));
  VALUE("xor" + type, T, T(a ^ b));
  VALUE("not" + type, T, T(~a));
  VALUE("shl" + type, T, T(u32(b) < bits ? a << u32(b) : 0));
  VALUE("shr" + type, T, T(u32(b) < bits ? a >> u32(b) : -(a < 0)));
  VALUE("cvt.u16" + type, T, u16(a));
  VALUE("cvt.u32" + type, T, u32(a));
  VALUE("cvt.u64" + type, T, u64(a));
  VALUE("cvt.s64" + type, T, s64(a));
  VALUE("cvt.rn.f32" + type, T, f32(a));
}

inline void define_bits() {
  VALUE("mov.pred", bool, a);
  VALUE("not.pred", bool, !a);
  VALUE("and.pred", bool, a && b);
  VALUE("or.pred", bool, a || b);
  VALUE("xor.pred", bool, a != b);
  VALUE("popc.b32", u32, std::popcount(a));
  LANE("unpack.b32", u32 word = IN(u32, 2); OUT(0, word & 0xffff); OUT(1, word >> 16));
  LANE("lop3.b32", u32 a = IN(u32, 1), b = IN(u32, 2), c = IN(u32, 3), result = 0;
       for (int i = 0; i < 8; i++)
         result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) & -(IN(u32, 4) >> i & 1);
       OUT(0, result));
  LANE("prmt.b32", u64 bytes = IN(u32, 1) | IN(u64, 2) << 32, result = 0;
       for (int i = 0; i < 4; i++) {
         u64 choice = IN(u64, 3) >> 4 * i, byte = bytes >> 8 * (choice & 7) & 255;
         result |= (choice & 8 ? -(byte >> 7) & 255 : byte) << 8 * i;
       } OUT(0, result));
}

// The approximate functions are exact here.
inline void define_floats() {
  define_comparisons<f32>(".f32");
  for (std::string type : {".f32", ".rn.f32"}) {
    VALUE("add" + type, f32, a + b);
    VALUE("sub" + type, f32, a - b);
    VALUE("mul" + type, f32, a * b);
    VALUE("div" + type, f32, a / b);
    VALUE("fma" + type, f32, std::fma(a, b, c));
    VALUE("rcp" + type, f32, 1 / a);
    VALUE("sqrt" + type, f32, std::sqrt(a));
  }
  VALUE("add.rz.f32", f32, toward_zero(double(a) + b));
  VALUE("fma.rm.f32", f32, downward((long double)a * b + c));
  VALUE("neg.f32", f32, -a);
  VALUE("abs.f32", f32, std::fabs(a));
  VALUE("min.f32", f32, std::fmin(a, b));
  VALUE("max.f32", f32, std::fmax(a, b));
  VALUE("min.NaN.f32", f32, std::isunordered(a, b) ? NAN : std::fmin(a, b));
  VALUE("max.NaN.f32", f32, std::isunordered(a, b) ? NAN : std::fmax(a, b));
  VALUE("setp.neu.f32", f32, a != b);
  VALUE("ex2.approx.ftz.f32", f32, std::exp2(a));
  VALUE("tanh.approx.f32", f32, std::tanh(a));
  VALUE("cvt.sat.f32.f32", f32, a > 0 ? std::fmin(a, 1.f) : 0.f);
  VALUE("cvt.f32.f16", u16, from_f16(a));
  VALUE("cvt.rn.f16x2.f32", f32, to_f16(a) << 16 | to_f16(b));
  VALUE("cvt.rn.bf16x2.f32", f32, to_bf16(a) << 16 | to_bf16(b));
  VALUE("cvt.rn.satfinite.e4m3x2.f32", f32, to_e4m3(a) << 8 | to_e4m3(b));
  VALUE("fma.rn.bf16x2", u32, fma_bf16(a >> 16, b >> 16, c >> 16) << 16 | fma_bf16(a, b, c));
}

using Space = void* (*)(u64, u32);

template <Space space, class T, int count>
void define_access(std::string name) {
  LANE("ld" + name, T* from = (T*)space(AT(count), count * sizeof(T));
       for (int i = 0; i < count; i++) OUT(i, from[i]));
  LANE("st" + name, T* to = (T*)space(AT(0), count * sizeof(T));
       for (int i = 0; i < count; i++) to[i] = IN(T, 2 + i));
}

template <Space space>
void define_space(std::string name) {
  define_access<space, uint8_t, 1>(name + ".b8");
  define_access<space, u16, 1>(name + ".b16");
  define_access<space, u16, 1>(name + ".u16");
  define_access<space, u32, 1>(name + ".b32");
  define_access<space, u32, 2>(name + ".v2.b32");
  define_access<space, u32, 4>(name + ".v4.b32");
  LANE("red" + name + ".add.s32", *(u32*)space(AT(0), 4) += IN(u32, 2));
  LANE("atom" + name + ".add.s32", u32& own = *(u32*)space(AT(1), 4);
       u32 old = own; own += IN(u32, 3); OUT(0, old));
}

inline void define_memory() {
  define_space<global>(".global");
  define_space<shared>(".shared");
  LANE("ld.param.b32", OUT(0, *(u32*)parameters[IN(u32, 1)]));
  LANE("ld.param.b64", OUT(0, *(u64*)parameters[IN(u32, 1)]));
  LANE("prefetch.global.L2");
  LANE("discard.global.L2", std::memset(global(AT(0), 128), POISON, 128));
  LANE("mbarrier.init.shared.b64", shared(AT(0), 8); barriers[AT(0)] = {IN(u32, 2), IN(u32, 2), 0});
  LANE("mbarrier.arrive.shared.b64", arrive(AT(1)));
  LANE("mbarrier.test_wait.parity.shared.b64", OUT(0, barrier_at(AT(1)).phase != IN(u32, 3)));
  LANE("cp.async.sized", step.copies[lane].start(AT(0), AT(2), IN(u32, 4), IN(u32, 5)));
  LANE("cp.async.unless",
       step.copies[lane].start(AT(0), AT(2), IN(u32, 4), IN(u32, 4) * !IN(bool, 5)));
  LANE("cp.async.mbarrier.arrive.noinc.shared.b64", step.copies[lane].arrive_later(AT(0)));
  LANE("cp.async.wait_all",
       while (!step.copies[lane].queue.empty()) step.copies[lane].finish_some());
}

template <class Source>
void shuffle(const Step& step, int whole_warp, Source source) {
  u32 values[LANES];
  EACH_LANE values[lane] = IN(u32, 1);
  EACH_LANE {
    int clamp = IN(s32, 3) & 255, own = IN(s32, 3) >> 8;  // a segment's bits stay the lane's own
    require(clamp == whole_warp && IN(u32, 4) == ALL, "only whole warps' shuffles are known");
    int other = (source(lane, IN(s32, 2) % LANES) & ~own) | (lane & own);
    OUT(0, values[other < 0 ? lane : other]);
  }
}

template <class Combine>
void reduce(const Step& step, Combine combine) {
  s32 result = step.get<s32>(1, 0);
  EACH_LANE result = combine(result, IN(s32, 1));
  EACH_LANE {
    require(IN(u32, 2) == ALL, "only whole warps' reductions are known");
    OUT(0, result);
  }
}

// [16, K] by [8, K], with `packed` values in a register.
template <int packed, f32 value_of(u32)>
void multiply(const Step& step) {
  constexpr int K = 8 * packed;
  f32 a[16][K], b[K][8], sums[16][8] = {};
  EACH_LANE for (int j = 0; j < packed; j++) {
    int row = lane / 4, k = lane % 4 * packed + j, shift = 32 / packed * j;
    for (int i = 0; i < 4; i++)
      a[row + i % 2 * 8][k + i / 2 * K / 2] = value_of(IN(u32, 4 + i) >> shift);
    for (int i = 0; i < 2; i++) b[k + i * K / 2][row] = value_of(IN(u32, 8 + i) >> shift);
  }
  for (int k = 0; k < K; k++)
    for (int m = 0; m < 16; m++)
#pragma omp simd
      for (int n = 0; n < 8; n++) sums[m][n] += a[m][k] * b[k][n];
  EACH_LANE for (int i = 0; i < 4; i++)
    OUT(i, sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] + IN(f32, 10 + i));
}

inline void define_collectives() {
  WARP("bar.warp.sync");
  WARP("shfl.sync.idx.b32", shuffle(step, 31, [](int, int by) { return by; }));
  WARP("shfl.sync.bfly.b32", shuffle(step, 31, [](int lane, int by) { return lane ^ by; }));
  WARP("shfl.sync.up.b32", shuffle(step, 0, [](int lane, int by) { return lane - by; }));
  WARP("redux.sync.min.s32", reduce(step, [](s32 a, s32 b) { return std::min(a, b); }));
  WARP("redux.sync.max.s32", reduce(step, [](s32 a, s32 b) { return std::max(a, b); }));
  WARP("vote.sync.ballot.b32", u32 votes = 0;
       EACH_LANE votes |= u32(IN(bool, 1)) << lane;
       EACH_LANE OUT(0, votes));
  WARP("ldmatrix.sync.aligned.m8n8.x4.shared.b16", u32* rows[LANES];
       EACH_LANE rows[lane] = (u32*)shared(AT(4), 16);
       EACH_LANE for (int i = 0; i < 4; i++) OUT(i, rows[8 * i + lane / 4][lane % 4]));
  WARP("movmatrix.sync.aligned.m8n8.trans.b16", u16 halves[8][8];
       EACH_LANE for (int i = 0; i < 2; i++)
         halves[lane % 4 * 2 + i][lane / 4] = IN(u32, 1) >> 16 * i;
       EACH_LANE OUT(0, ((u32*)halves)[lane]));
  WARP("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", multiply<2, from_bf16>(step));
  WARP("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", multiply<4, from_e4m3>(step));
}

inline void define_instructions() {
  define_integers<u16>(".u16"), define_integers<u16>(".b16");
  define_integers<u32>(".u32"), define_integers<u32>(".b32"), define_integers<s32>(".s32");
  define_integers<u64>(".u64"), define_integers<u64>(".b64"), define_integers<s64>(".s64");
  define_bits(), define_floats(), define_memory(), define_collectives();
}
