// Arithmetic, comparison, logic and dates. Types are told apart at run time, which costs nothing
// beside the memory traffic, so that one compilation serves all of them.
//
// Integers, decimals and times are fixed point: 128 bits wide here, and brought to one scale.
#include "../compare.cuh"
#include "../partition/stores.cuh"

constexpr int THREADS = 256, ITEMS = 4;
constexpr i128 MAX_I128 = ~u128(0) >> 1;

enum Op : i64 { ADD, SUBTRACT, MULTIPLY, DIVIDE, COPY, AND, OR, NOT, ROOT };
enum Part : i64 { YEAR, MONTH, DAY };

struct Int128 {
  u64 low, high;
  __device__ i128 value() const { return i128(u128(high) << 64 | low); }
};

// An operand with no data is a scalar. Its constant is then a number, a float64's bits, or the
// length of the text at `extra`. A fixed-point operand is multiplied by its factor as it is read.
struct OperandDescriptor { ColumnDescriptor column; Int128 constant, factor; };
// Where fixed-point results go. `*overflow` is set if one that is not null lies outside the bounds.
struct ResultDescriptor { u8* data; i64 width; const u8* mask; Int128 least, greatest; i64* overflow; };

#define EACH_ITEM _Pragma("unroll") for (int i = 0; i < ITEMS; i++)

__device__ __forceinline__ i64 row_of(int item) {
  return (i64(blockIdx.x) * ITEMS + item) * THREADS + threadIdx.x;
}

// The last row stands in for those past the end, so that all of a thread's loads are in flight.
__device__ __forceinline__ i64 row_within(int item, i64 count) { return min(row_of(item), count - 1); }

// The two rare and long cases are calls, which shortens the compilation.
__device__ __noinline__ i128 long_quotient(i128 a, i128 b) { return a / b; }

// On overflow this gives the largest number of the right sign, which no 38 digits reach.
__device__ __noinline__ i128 long_product(i128 a, i128 b) {
  u128 x = a < 0 ? -a : a, y = b < 0 ? -b : b;
  if (y >> 64) {
    const u128 kept = x;
    x = y;
    y = kept;
  }
  const u128 low = u128(u64(x)) * u64(y), high = u128(u64(x >> 64)) * u64(y) + (low >> 64);
  const i128 size = y >> 64 || high >> 63 ? MAX_I128 : i128(high << 64 | u64(low));
  return (a < 0) != (b < 0) ? -size : size;
}

__device__ __forceinline__ i128 product(i128 a, i128 b, bool& overflow) {
  if (a == i64(a) && b == i64(b)) return i128(i64(a)) * i64(b);
  const i128 value = long_product(a, b);
  overflow |= value == MAX_I128 || value == -MAX_I128;
  return value;
}

__device__ __forceinline__ void load_fixed_point(const OperandDescriptor& from, i64 count, i128* values,
                                                 bool* overflow) {
  const ColumnDescriptor& key = from.column;
  if (!key.data) {
    EACH_ITEM values[i] = from.constant.value();
  } else if (key.kind == SIGNED && key.width == 4) {
    EACH_ITEM values[i] = ((const int*)key.data)[row_within(i, count)];
  } else if (key.kind == SIGNED && key.width == 8) {
    EACH_ITEM values[i] = ((const i64*)key.data)[row_within(i, count)];
  } else if (key.width == 16) {
    EACH_ITEM values[i] = ((const i128*)key.data)[row_within(i, count)];
  } else {
    EACH_ITEM {
      const i64 row = row_within(i, count);
      values[i] = fixed_point_at(key, row);
      const i128 upper = key.width == 32 ? ((const i128*)key.data)[2 * row + 1] : values[i] >> 127;
      if (upper != values[i] >> 127) {
        overflow[i] = true;
        values[i] = upper < 0 ? -MAX_I128 : MAX_I128;
      }
    }
  }
  if (from.factor.value() != 1) EACH_ITEM values[i] = product(values[i], from.factor.value(), overflow[i]);
}

__device__ __forceinline__ void load_floats(const OperandDescriptor& from, i64 count, double* values) {
  if (!from.column.data) {
    EACH_ITEM values[i] = __longlong_as_double(from.constant.low);
  } else if (from.column.width == 8) {
    EACH_ITEM values[i] = ((const double*)from.column.data)[row_within(i, count)];
  } else {
    EACH_ITEM values[i] = float_at(from.column, row_within(i, count));
  }
}

// This is a call, since inline it makes the module take five times as long to compile.
__device__ __noinline__ void store_bits(u8* data, i64 width, i64 row, i128 value) {
  if (width == 16) ((i128*)data)[row] = value;
  else if (width == 8) ((u64*)data)[row] = value;
  else if (width == 4) ((u32*)data)[row] = value;
  else if (width == 1) data[row] = value;
  else if (width == 2) ((u16*)data)[row] = value;
  else {
    ((i128*)data)[2 * row] = value;
    ((i128*)data)[2 * row + 1] = value >> 127;
  }
}

__device__ __forceinline__ void store_fixed_point(const ResultDescriptor& to, i64 row, i128 value, bool overflow) {
  overflow |= value < to.least.value() || value > to.greatest.value();
  if (overflow && to.overflow && (!to.mask || to.mask[row])) *to.overflow = 1;
  store_bits(to.data, to.width, row, value);
}

// DIVIDE is by a positive number. It rounds down if `floors`, and else toward zero.
extern "C" __global__ void __launch_bounds__(THREADS)
    fixed_point_arithmetic(i64 count, Op op, OperandDescriptor left, OperandDescriptor right, i64 floors,
                           ResultDescriptor result) {
  i128 a[ITEMS], b[ITEMS];
  bool overflow[ITEMS] = {};
  load_fixed_point(left, count, a, overflow);
  load_fixed_point(right, count, b, overflow);
  EACH_ITEM {
    i128 value = a[i];
    if (op == MULTIPLY) {
      value = product(a[i], b[i], overflow[i]);
    } else if (op == DIVIDE) {
      value = a[i] == i64(a[i]) && b[i] == i64(b[i]) ? i128(i64(a[i]) / i64(b[i])) : long_quotient(a[i], b[i]);
      value -= floors && value * b[i] > a[i];
    } else if (op != COPY) {
      const i128 more = op == ADD ? b[i] : -b[i];
      value = i128(u128(a[i]) + u128(more));
      overflow[i] |= ((value ^ a[i]) & (value ^ more)) < 0;
    }
    if (row_of(i) < count) store_fixed_point(result, row_of(i), value, overflow[i]);
  }
}

// `true_for` has a bit each for less, equal, greater and unordered.
extern "C" __global__ void __launch_bounds__(THREADS)
    compare_fixed_point(i64 count, i64 true_for, OperandDescriptor left, OperandDescriptor right, u8* flags) {
  i128 a[ITEMS], b[ITEMS];
  bool overflow[ITEMS] = {};
  load_fixed_point(left, count, a, overflow);
  load_fixed_point(right, count, b, overflow);
  EACH_ITEM if (row_of(i) < count) flags[row_of(i)] = true_for >> 1 + three_way(a[i], b[i]) & 1;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fixed_point_to_float(i64 count, ColumnDescriptor key, i64 divisor_bits, double* floats) {
  EACH_ITEM {
    const i64 row = row_within(i, count);
    double value;
    if (key.kind == WIDE) {
      const i64* words = (const i64*)(key.data + row * key.width);
      int w = key.width / 8 - 1;
      while (w && words[w] == words[w - 1] >> 63) w--;
      for (value = words[w]; w--;) value = value * 0x1p64 + u64(words[w]);
    } else {
      value = key.kind == SIGNED ? double(signed_at(key, row)) : double(unsigned_at(key, row));
    }
    if (row_of(i) < count) floats[row] = value / __longlong_as_double(divisor_bits);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    float_to_fixed_point(i64 count, ColumnDescriptor key, ResultDescriptor result) {
  EACH_ITEM {
    if (row_of(i) >= count) return;
    const double value = float_at(key, row_of(i));
    const bool fits = value >= -0x1p63 && value < 0x1p64;
    store_fixed_point(result, row_of(i), value < 0 ? i128(i64(value)) : i128(u64(value)), !fits);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    float_arithmetic(i64 count, Op op, OperandDescriptor left, OperandDescriptor right, u8* data, i64 width) {
  double a[ITEMS], b[ITEMS];
  load_floats(left, count, a);
  load_floats(right, count, b);
  EACH_ITEM {
    if (row_of(i) >= count) return;
    const double value = op == ADD ? a[i] + b[i] : op == SUBTRACT ? a[i] - b[i]
                       : op == MULTIPLY ? a[i] * b[i] : op == DIVIDE ? a[i] / b[i]
                       : op == ROOT ? sqrt(a[i]) : a[i];
    if (width == 8) ((double*)data)[row_of(i)] = value;
    else ((float*)data)[row_of(i)] = value;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    compare_floats(i64 count, i64 true_for, OperandDescriptor left, OperandDescriptor right, u8* flags) {
  double a[ITEMS], b[ITEMS];
  load_floats(left, count, a);
  load_floats(right, count, b);
  EACH_ITEM if (row_of(i) < count)
    flags[row_of(i)] = true_for >> (a[i] < b[i] ? 0 : a[i] == b[i] ? 1 : a[i] > b[i] ? 2 : 3) & 1;
}

extern "C" __global__ void compare_text(i64 count, i64 true_for, OperandDescriptor left, OperandDescriptor right,
                                        u8* flags) {
  const i64 row = thread_number();
  if (row >= count) return;
  auto text = [&](const OperandDescriptor& of) {
    return of.column.data ? text_at(of.column, row) : Text{.bytes = of.column.extra, .length = i64(of.constant.low)};
  };
  const Text a = text(left), b = text(right);
  const bool lengths_tell = a.length != b.length && (true_for & 1) == (true_for >> 2 & 1);
  flags[row] = true_for >> (lengths_tell ? 0 : 1 + compare_texts(a, b)) & 1;
}

// Matches SQL's LIKE. The pattern has a word for each byte, with -1 for any run of characters and
// -2 for any one.
extern "C" __global__ void like(i64 count, ColumnDescriptor key, const i64* pattern, i64 length, i64 utf8, u8* flags) {
  const i64 row = thread_number();
  if (row >= count) return;
  const Text text = text_at(key, row);
  auto after = [&](i64 at) {
    do at++;
    while (utf8 && at < text.length && (text.bytes[at] & 0xc0) == 0x80);
    return at;
  };
  // After a mismatch, the latest run takes one more character.
  i64 at = 0, step = 0, run_end = 0, after_run = -1;
  while (at < text.length) {
    const i64 wanted = step < length ? pattern[step] : 256;
    if (wanted == -1) {
      step++;
      after_run = step;
      run_end = at;
    } else if (wanted == -2) {
      step++;
      at = after(at);
    } else if (wanted == text.bytes[at]) {
      step++;
      at++;
    } else if (after_run < 0) {
      break;
    } else {
      step = after_run;
      run_end = after(run_end);
      at = run_end;
    }
    if (after_run == length) at = text.length;
  }
  while (step < length && pattern[step] == -1) step++;
  flags[row] = at == text.length && step == length;
}

// Three-valued logic: a null is unknown. `valid` is null if neither side has a mask.
extern "C" __global__ void __launch_bounds__(THREADS)
    logic(i64 count, Op op, OperandDescriptor left, OperandDescriptor right, u8* flags, u8* valid) {
  auto known = [](const OperandDescriptor& of, i64 row) {
    return of.column.kind != NULL_KEY && !is_null(of.column, row);
  };
  auto value = [](const OperandDescriptor& of, i64 row) {
    return bool(of.column.data ? of.column.data[row] : of.constant.low);
  };
  bool a[ITEMS], b[ITEMS];
  EACH_ITEM a[i] = value(left, row_within(i, count)), b[i] = value(right, row_within(i, count));
  EACH_ITEM {
    const i64 row = row_of(i);
    if (row >= count) return;
    const bool a_known = known(left, row), b_known = known(right, row), decisive = op == OR;
    const bool decided = (a_known && a[i] == decisive) || (b_known && b[i] == decisive);
    flags[row] = op == NOT ? !a[i] : decided == decisive;
    if (valid) valid[row] = decided || (a_known && b_known);
  }
}

// Copies `yes` or `no`. A scalar grows by its factor with each row, to stand for row numbers.
extern "C" __global__ void __launch_bounds__(THREADS)
    choose(i64 count, ColumnDescriptor condition, OperandDescriptor yes, OperandDescriptor no, u8* data, i64 width,
           u8* valid) {
  EACH_ITEM {
    const i64 row = row_of(i);
    if (row >= count) return;
    auto copy = [&](const OperandDescriptor& from) {
      if (valid) valid[row] = from.column.kind != NULL_KEY && !is_null(from.column, row);
      if (!from.column.data) return store_bits(data, width, row, from.constant.value() + i64(row * from.factor.low));
      with_word(width,
                [&](auto word) { ((decltype(word)*)data)[row] = ((const decltype(word)*)from.column.data)[row]; });
    };
    if (condition.data[row] && !is_null(condition, row)) copy(yes);
    else copy(no);
  }
}

__device__ __forceinline__ i64 floor_divide(i64 a, i64 b) { return a / b - (a % b < 0); }

// Counts in eras of 400 years that begin on 1 March, so that a leap day comes last in its year.
extern "C" __global__ void date_part(i64 count, ColumnDescriptor key, i64 units_per_day, Part part, i64* parts) {
  const i64 row = thread_number();
  if (row >= count) return;
  const i64 units = signed_at(key, row);
  const i64 days = (units_per_day == 1 ? units : floor_divide(units, units_per_day)) + 719468;
  const i64 era = floor_divide(days, 146097);
  const int in_era = days - era * 146097;
  const int year = (in_era - in_era / 1460 + in_era / 36524 - in_era / 146096) / 365;
  const int in_year = in_era - (365 * year + year / 4 - year / 100), from_march = (5 * in_year + 2) / 153;
  parts[row] = part == YEAR ? 400 * era + year + (from_march >= 10)
             : part == MONTH ? (from_march + 2) % 12 + 1 : in_year - (153 * from_march + 2) / 5 + 1;
}
