from spanmem.compat.wholegraph import (
    create_node_classification_datasets,
    get_train_dataloader,
    get_valid_test_dataloader,
)

__all__ = [
    "create_node_classification_datasets",
    "get_train_dataloader",
    "get_valid_test_dataloader",
]
