// What the generated code of expressions calls. It is plain C++20 with no system header, so that
// tests can compile it for the host. No function traps, whatever bits a null's value has.
#pragma once

#include "row_numbers.cuh"
#include "row_text.cuh"

namespace fn {

// Says whether a value is among `count` sorted ones of its type.
template <typename T>
ROW_FUNCTION bool is_in(T value, const u8* table, i64 count) {
  const T* items = reinterpret_cast<const T*>(table);
  if (!count) return false;
  for (int left = int(count); left > 1; left -= left / 2) {
    if (!less(value, items[left / 2])) items += left / 2;
  }
  return equal(value, *items);
}

// A table of text starts with `count` + 1 offsets from its own start. Shorter items come first.
ROW_FUNCTION bool is_in(Text value, const u8* table, i64 count) {
  const i64* offsets = reinterpret_cast<const i64*>(table);
  int first = 0, end = int(count);
  while (first < end) {
    const int middle = (first + end) / 2;
    const Text item{table + offsets[middle], offsets[middle + 1] - offsets[middle]};
    const i64 order = value.length == item.length ? compare(value, item) : value.length - item.length;
    if (!order) return true;
    if (order < 0) end = middle;
    else first = middle + 1;
  }
  return false;
}

struct CivilDate { int year, month, day; };

// Gives the Gregorian date of a day since 1970, for up to 100 million days either way.
ROW_FUNCTION CivilDate civil_date(int days) {
  // Count from 1 March of a year far back that 400 divides, so that a leap day ends its year.
  constexpr u32 CYCLES_BACK = 700, CYCLE_DAYS = 146097, MARCH_0_TO_1970 = 719468;
  const u32 quarter_days = 4 * (u32(days) + MARCH_0_TO_1970 + CYCLES_BACK * CYCLE_DAYS) + 3;
  const u32 century = quarter_days / CYCLE_DAYS;
  const u32 in_century = quarter_days % CYCLE_DAYS | 3;
  const u32 day_of_year = in_century % 1461 / 4;
  const u32 from_march = (5 * day_of_year + 2) / 153;
  const bool is_next_year = from_march >= 10;
  return {
      .year = int(100 * century + in_century / 1461 + is_next_year - 400 * CYCLES_BACK),
      .month = int(is_next_year ? from_march - 9 : from_march + 3),
      .day = int(day_of_year - (153 * from_march + 2) / 5 + 1),
  };
}

}  // namespace fn
