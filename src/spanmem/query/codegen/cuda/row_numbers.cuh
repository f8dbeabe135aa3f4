// Arithmetic on integers, decimals and floats, as Polars does it. See row_functions.cuh.
// Compile it so that a product and a sum are not fused, which would round only once.
#pragma once

#include "../../../device/kernels/integers.cuh"

#ifdef __CUDACC__
#define ROW_FUNCTION __device__ __forceinline__
#define LONG_ROW_FUNCTION inline __device__ __noinline__
#define MATH(name) ::name
#else
#define ROW_FUNCTION inline
#define LONG_ROW_FUNCTION inline
#define MATH(name) __builtin_##name
#endif

namespace fn {

enum Rounding { FLOOR, CEIL, TOWARD_ZERO, HALF_TO_EVEN, HALF_AWAY_FROM_ZERO };

constexpr i64 MAX_WORD = 0x7fffffffffffffffll;

template <typename T> constexpr bool is_signed = T(-1) < T(0);

// The unsigned type in which an integer's arithmetic wraps around.
template <int BYTES> struct Unsigned { using Type = u32; };
template <> struct Unsigned<8> { using Type = u64; };
template <> struct Unsigned<16> { using Type = u128; };
template <typename T> using Bits = typename Unsigned<sizeof(T)>::Type;

ROW_FUNCTION i128 from_words(i64 high, u64 low) { return i128(u128(u64(high)) << 64 | low); }
ROW_FUNCTION bool fits_a_word(i128 value) { return value == i64(value); }

ROW_FUNCTION double double_of(i64 bits) {
  union { i64 bits; double value; } both{bits};
  return both.value;
}

template <typename T> ROW_FUNCTION T add(T a, T b) { return T(Bits<T>(a) + Bits<T>(b)); }
template <typename T> ROW_FUNCTION T subtract(T a, T b) { return T(Bits<T>(a) - Bits<T>(b)); }
template <typename T> ROW_FUNCTION T multiply(T a, T b) { return T(Bits<T>(a) * Bits<T>(b)); }
template <typename T> ROW_FUNCTION T negate(T a) { return T(0 - Bits<T>(a)); }
template <typename T> ROW_FUNCTION T absolute(T a) { return a < 0 ? negate(a) : a; }
template <typename T> ROW_FUNCTION T sign(T a) { return a > 0 ? T(1) : a < 0 ? T(-1) : a; }

ROW_FUNCTION float add(float a, float b) { return a + b; }
ROW_FUNCTION double add(double a, double b) { return a + b; }
ROW_FUNCTION float subtract(float a, float b) { return a - b; }
ROW_FUNCTION double subtract(double a, double b) { return a - b; }
ROW_FUNCTION float multiply(float a, float b) { return a * b; }
ROW_FUNCTION double multiply(double a, double b) { return a * b; }
ROW_FUNCTION float negate(float a) { return -a; }
ROW_FUNCTION double negate(double a) { return -a; }
ROW_FUNCTION float absolute(float a) { return MATH(fabsf)(a); }
ROW_FUNCTION double absolute(double a) { return MATH(fabs)(a); }
ROW_FUNCTION float root(float a) { return MATH(sqrtf)(a); }
ROW_FUNCTION double root(double a) { return MATH(sqrt)(a); }
ROW_FUNCTION float float_remainder(float a, float b) { return MATH(fmodf)(a, b); }
ROW_FUNCTION double float_remainder(double a, double b) { return MATH(fmod)(a, b); }

template <typename T> ROW_FUNCTION bool is_nan(T a) { return a != a; }
template <typename T> ROW_FUNCTION bool is_finite(T a) { return absolute(double(a)) <= 1.7976931348623157e308; }

// All NaNs are equal, and greater than every number.
template <typename T> ROW_FUNCTION bool equal(T a, T b) { return a == b || (is_nan(a) && is_nan(b)); }
template <typename T> ROW_FUNCTION bool less(T a, T b) { return !(a >= b) && !is_nan(a); }

template <Rounding MODE, typename T>
ROW_FUNCTION T round(T value) {
  if constexpr (MODE == FLOOR) return T(MATH(floor)(double(value)));
  else if constexpr (MODE == CEIL) return T(MATH(ceil)(double(value)));
  else if constexpr (MODE == TOWARD_ZERO) return T(MATH(trunc)(double(value)));
  else if constexpr (MODE == HALF_TO_EVEN) return T(MATH(rint)(double(value)));
  else return T(MATH(round)(double(value)));
}

// Rounds to a multiple of 1 / `factor`. A value that is too large for that is whole already.
template <Rounding MODE, typename T>
ROW_FUNCTION T round_to(T value, double factor) {
  const T rounded = T(round<MODE>(multiply(double(value), factor)) / factor);
  return is_finite(rounded) ? rounded : value;
}

template <typename T> constexpr T greatest = T(~u64(0) >> (64 - 8 * sizeof(T) + is_signed<T>));
template <typename T> constexpr T least = T(~greatest<T>);

// Says whether an integer type holds the whole part of a float.
template <typename T>
ROW_FUNCTION bool fits(double value) {
  const double whole = round<TOWARD_ZERO>(value);
  return whole >= double(least<T>) && whole < 2.0 * double(greatest<T> / 2 + 1);
}

// Gives the whole part of a float, or the nearest integer of the type. A NaN gives 0.
template <typename T>
ROW_FUNCTION T saturated(double value) {
  if (fits<T>(value)) return T(value);
  return is_nan(value) ? T(0) : value < 0 ? least<T> : greatest<T>;
}

LONG_ROW_FUNCTION u128 long_quotient(u128 a, u128 b) { return a / b; }

// Divides toward zero. The least integer over -1 wraps around, and a divisor of 0 counts as 1.
template <typename T>
ROW_FUNCTION T truncated_quotient(T a, T b) {
  if constexpr (sizeof(T) == 16) {
    const u128 x = absolute(a), y = b ? absolute(b) : 1;
    const i128 whole = (x | y) >> 64 ? long_quotient(x, y) : u64(x) / u64(y);
    return (a < 0) != (b < 0) ? negate(whole) : whole;
  } else {
    if (is_signed<T> && b == T(-1)) return negate(a);
    return b ? T(a / b) : a;
  }
}

template <Rounding MODE, typename T>
ROW_FUNCTION T quotient(T a, T b) {
  const T whole = truncated_quotient(a, b);
  const T rest = subtract(a, multiply(whole, b));
  if (MODE == TOWARD_ZERO || !rest) return whole;
  const bool is_negative = (a < 0) != (b < 0);
  const T away_from_zero = is_negative ? subtract(whole, T(1)) : add(whole, T(1));
  if (MODE == FLOOR || MODE == CEIL) return is_negative == (MODE == FLOOR) ? away_from_zero : whole;
  const Bits<T> passed = absolute(rest), left = Bits<T>(absolute(b)) - passed;
  const bool tie_goes_away = MODE == HALF_AWAY_FROM_ZERO || (whole & 1);
  return passed > left || (passed == left && tie_goes_away) ? away_from_zero : whole;
}

template <Rounding MODE, typename T>
ROW_FUNCTION T remainder(T a, T b) {
  return subtract(a, multiply(quotient<MODE>(a, b), b));
}

// A product of decimals. If it has more than 38 digits, the value is 10^38 with the right sign.
struct Checked { i128 value; bool overflow; };

constexpr i128 power_of_ten(int digits) { return digits ? 10 * power_of_ten(digits - 1) : 1; }
constexpr i128 TEN_TO_THE_38 = power_of_ten(38);

LONG_ROW_FUNCTION i128 saturated_product(i128 a, i128 b) {
  const u128 x = absolute(a), y = absolute(b);
  const u128 large = x > y ? x : y, small = x > y ? y : x;
  const u128 low = u128(u64(large)) * u64(small);
  const u128 high = (large >> 64) * u64(small) + (low >> 64);
  const u128 exact = high << 64 | u64(low);
  const bool overflow = (small | high) >> 64 || exact >= u128(TEN_TO_THE_38);
  const i128 magnitude = overflow ? TEN_TO_THE_38 : i128(exact);
  return (a < 0) != (b < 0) ? -magnitude : magnitude;
}

ROW_FUNCTION Checked checked_product(i128 a, i128 b) {
  if (fits_a_word(a) && fits_a_word(b)) return {i128(i64(a)) * i64(b), false};
  const i128 value = saturated_product(a, b);
  return {value, absolute(value) == TEN_TO_THE_38};
}

// Gives the double that is nearest to a quotient. The divisor is positive and below 2^127.
LONG_ROW_FUNCTION double nearest_quotient(i128 dividend, u128 divisor) {
  if (!dividend) return 0;
  const u128 magnitude = absolute(dividend);
  u128 bits = long_quotient(magnitude, divisor), rest = magnitude - bits * divisor;
  double unit = 1;
  // Make 64 bits of it, of which the lowest also says whether any further bit is set.
  for (; bits >> 63 == 0; unit /= 2) {
    rest *= 2;
    bits = 2 * bits + (rest >= divisor);
    if (rest >= divisor) rest -= divisor;
  }
  for (; bits >> 64; unit *= 2) bits = bits >> 1 | (bits & 1);
  return double(u64(bits) | (rest != 0)) * (dividend < 0 ? -unit : unit);
}

template <int SCALE>
ROW_FUNCTION double decimal_as_double(i128 value) {
  constexpr i128 POWER = power_of_ten(SCALE);
  if constexpr (SCALE <= 18) {  // Where both are exact as doubles, one division rounds rightly.
    if (u128(absolute(value)) >> 53 == 0) return double(i64(value)) / double(i64(POWER));
  }
  return nearest_quotient(value, POWER);
}

}  // namespace fn
