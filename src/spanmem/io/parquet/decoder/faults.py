"""The words for each fault that the kernels find, as they follow a column chunk's name."""

from spanmem.io.parquet.decoder.kernels import structs

FAULTS = {
    structs.BAD_HEADER: "has a page header that is malformed or cut off",
    structs.CUT_OFF: "has a page that is cut off",
    structs.BAD_SIZE: "has a page that states an impossible size",
    structs.BAD_ENCODING: "has a page whose encoding does not suit its type",
    structs.BAD_DICTIONARY: "has a dictionary page that is malformed or misplaced",
    structs.BAD_LEVELS: "has a page whose levels are malformed or cut off",
    structs.BAD_VALUES: "has a page whose values are malformed or cut off",
    structs.BAD_CODE: "has a code that lies outside its dictionary",
    structs.WIDE_DECIMAL: "has a decimal with more digits than its type allows",
    structs.BAD_LIST_SIZE: "has a list of another size than its type states",
    structs.BEGINS_IN_LIST: "begins within a list",
    structs.BAD_ROW_COUNT: "does not have the rows that its footer states",
}
