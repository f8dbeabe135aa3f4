// Attaches to NVTX as Nsight does, and prints the ranges.
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>

static int push(const char* name) { return dprintf(1, "push %s\n", name) < 0; }
static int pop(void) { return dprintf(1, "pop\n") < 0; }
static int push_with_attributes(const nvtxEventAttributes_t* range) {
  return push(range->messageType == NVTX_MESSAGE_TYPE_ASCII ? range->message.ascii : "?");
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t exported) {
  const NvtxExportTableCallbacks* callbacks = exported(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable table;
  unsigned size;
  if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size)) return 0;
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *table[NVTX_CBID_CORE_RangePushEx] = (NvtxFunctionPointer)push_with_attributes;
  *table[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
