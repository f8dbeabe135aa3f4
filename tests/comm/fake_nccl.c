// A stand-in for libnccl that prints its calls, and answers as a non-blocking communicator does.

#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6, IN_PROGRESS = 7 };
enum { UNKNOWN_PEER = 8, DYING_PEER = 9 };

typedef struct { char bytes[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking; } ConfigStart;

static int polls_left, final_status;

int ncclGetVersion(int *version) { *version = 22809; return SUCCESS; }
const char *ncclGetErrorString(int status) { return status == REMOTE_ERROR ? "remote" : "invalid"; }
const char *ncclGetLastError(void *comm) { return "details"; }

int ncclGetUniqueId(UniqueId *id) {
    for (int i = 0; i < 128; i++) id->bytes[i] = i;
    return SUCCESS;
}

int ncclCommInitRankConfig(void **comm, int size, UniqueId id, int rank, ConfigStart *config) {
    dprintf(1, "join rank=%d size=%d id=%d blocking=%d\n", rank, size, id.bytes[127], config->blocking);
    *comm = (void *)0xc0;
    polls_left = 2;
    return IN_PROGRESS;
}

int ncclCommGetAsyncError(void *comm, int *status) {
    *status = polls_left-- > 0 ? IN_PROGRESS : final_status;
    return SUCCESS;
}

static int transfer(const char *name, void *data, size_t count, int type, int peer, void *comm, void *stream) {
    if (peer == UNKNOWN_PEER) return INVALID_ARGUMENT;
    if (peer == DYING_PEER) final_status = REMOTE_ERROR;
    dprintf(1, "%s %p count=%zu type=%d peer=%d comm=%p stream=%p\n", name, data, count, type, peer, comm, stream);
    return IN_PROGRESS;
}

int ncclSend(void *data, size_t count, int type, int peer, void *comm, void *stream) {
    return transfer("send", data, count, type, peer, comm, stream);
}

int ncclRecv(void *data, size_t count, int type, int peer, void *comm, void *stream) {
    return transfer("recv", data, count, type, peer, comm, stream);
}

int ncclGroupStart(void) { dprintf(1, "start\n"); return SUCCESS; }
int ncclGroupEnd(void) { dprintf(1, "end\n"); polls_left = 1; return IN_PROGRESS; }
int ncclCommAbort(void *comm) { dprintf(1, "abort %p\n", comm); return SUCCESS; }
