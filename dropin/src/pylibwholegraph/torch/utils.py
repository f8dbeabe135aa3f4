from spanmem.compat.wholegraph import get_part_file_list, get_part_file_name
from spanmem.compat.wholegraph._files.listing import get_file_size

__all__ = ["get_file_size", "get_part_file_list", "get_part_file_name"]
