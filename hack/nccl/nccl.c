/* A stand-in for libnccl that moves host memory over TCP, for machines with no GPU.
 *
 * It has NCCL's C interface, so the sender and vLLM both call it through the code they ship.
 * As in NCCL, the unique id is an address to meet at, ranks form a ring, a broadcast is pipelined
 * around it, and nothing times out. Unlike NCCL, calls block, a dead peer is reported at once, and
 * ranks that disagree about a collective get an error where NCCL would hang or corrupt.
 * Rank 0 must be the process that made the id.
 */
#define _GNU_SOURCE
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { SUCCESS = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INVALID_USAGE = 5, REMOTE_ERROR = 6 };
enum { FLOAT32 = 7, SUM = 0, PIECE = 256 << 10 };
enum { BROADCAST = 1, ALL_REDUCE };

typedef union {
  struct sockaddr any;
  struct sockaddr_in v4;
  struct sockaddr_in6 v6;
} Address;
typedef union {
  char bytes[128];
  struct { Address address; int listener, pid; };
} UniqueId;
typedef struct { int rank, size, previous, next; } Comm;
typedef struct { int rank, size; Address address; } Hello;
typedef struct { uint64_t operation, root, bytes; } Header;

static const size_t ITEM_SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

static int send_all(int fd, const void *data, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t sent = send(fd, (const char *)data + done, size - done, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return 0;
    if (sent > 0) done += sent;
  }
  return 1;
}

static int receive_all(int fd, void *data, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t got = recv(fd, (char *)data + done, size - done, MSG_WAITALL);
    if (got == 0 || (got < 0 && errno != EINTR)) return 0;
    if (got > 0) done += got;
  }
  return 1;
}

/* Listens on the interface that NCCL_SOCKET_IFNAME names, or else on loopback. */
static int listen_anywhere(Address *address) {
  const char *name = getenv("NCCL_SOCKET_IFNAME");
  struct ifaddrs *interfaces;
  if (getifaddrs(&interfaces)) return -1;
  memset(address, 0, sizeof *address);
  for (struct ifaddrs *it = interfaces; it && !address->any.sa_family; it = it->ifa_next) {
    if (!it->ifa_addr || strcmp(it->ifa_name, name ? name : "lo")) continue;
    if (it->ifa_addr->sa_family == AF_INET) address->v4 = *(struct sockaddr_in *)it->ifa_addr;
    if (it->ifa_addr->sa_family == AF_INET6) address->v6 = *(struct sockaddr_in6 *)it->ifa_addr;
  }
  freeifaddrs(interfaces);
  socklen_t length = sizeof *address;
  int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (!bind(fd, &address->any, length) && !listen(fd, 1024) &&
      !getsockname(fd, &address->any, &length))
    return fd;
  close(fd);
  return -1;
}

static int dial(const Address *address) {
  int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0), on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (!connect(fd, &address->any, sizeof *address)) return fd;
  close(fd);
  return -1;
}

/* Rank 0 hears from every rank, then tells each the address of the next. */
static int introduce(int listener, const Hello *own, Address *next) {
  int size = own->size, ok = 1, peers[size];
  Address addresses[size];
  memset(peers, -1, sizeof peers);
  addresses[0] = own->address;
  for (int joined = 1; ok && joined < size; joined++) {
    Hello hello;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    ok = receive_all(fd, &hello, sizeof hello) && hello.size == size && hello.rank > 0 &&
         hello.rank < size && peers[hello.rank] < 0;
    if (ok) {
      peers[hello.rank] = fd;
      addresses[hello.rank] = hello.address;
    } else {
      close(fd);
    }
  }
  for (int rank = 1; rank < size; rank++) {
    ok = ok && send_all(peers[rank], &addresses[(rank + 1) % size], sizeof(Address));
    close(peers[rank]);
  }
  close(listener);
  *next = addresses[1 % size];
  return ok;
}

/* Breaking the ring passes the failure on to every other rank. */
static int fail(Comm *comm, int error) {
  shutdown(comm->previous, SHUT_RDWR);
  shutdown(comm->next, SHUT_RDWR);
  return error;
}

static int expect(Comm *comm, const Header *own) {
  Header theirs;
  if (!receive_all(comm->previous, &theirs, sizeof theirs)) return fail(comm, REMOTE_ERROR);
  return memcmp(&theirs, own, sizeof theirs) ? fail(comm, INVALID_USAGE) : SUCCESS;
}

int ncclGetUniqueId(UniqueId *id) {
  memset(id, 0, sizeof *id);
  id->pid = getpid();
  id->listener = listen_anywhere(&id->address);
  return id->listener < 0 ? SYSTEM_ERROR : SUCCESS;
}

int ncclCommInitRank(Comm **out, int size, UniqueId id, int rank) {
  if (rank < 0 || rank >= size || (rank == 0 && id.pid != getpid())) return INVALID_ARGUMENT;
  Hello hello = {rank, size};
  Address next;
  int listener = listen_anywhere(&hello.address), ok;
  if (listener < 0) return SYSTEM_ERROR;
  if (rank == 0) {
    ok = introduce(id.listener, &hello, &next);
  } else {
    int root = dial(&id.address);
    ok = send_all(root, &hello, sizeof hello) && receive_all(root, &next, sizeof next);
    close(root);
  }
  Comm comm = {rank, size, -1, ok ? dial(&next) : -1};
  if (comm.next >= 0) comm.previous = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
  close(listener);
  if (comm.previous < 0) {
    close(comm.next);
    return REMOTE_ERROR;
  }
  *out = memcpy(malloc(sizeof comm), &comm, sizeof comm);
  return SUCCESS;
}

int ncclBroadcast(const void *source, void *target, size_t count, int type, int root, Comm *comm,
                  void *stream) {
  if (type < 0 || type >= (int)(sizeof ITEM_SIZES / sizeof *ITEM_SIZES)) return INVALID_ARGUMENT;
  Header header = {BROADCAST, root, count * ITEM_SIZES[type]};
  int first = comm->rank == root, last = (comm->rank + 1) % comm->size == root, error;
  if (!header.bytes) return SUCCESS;
  if (first && source != target) memcpy(target, source, header.bytes);
  if (!first && (error = expect(comm, &header))) return error;
  if (!last && !send_all(comm->next, &header, sizeof header)) return fail(comm, REMOTE_ERROR);
  for (size_t done = 0; done < header.bytes; done += PIECE) {
    char *piece = (char *)target + done;
    size_t size = header.bytes - done < PIECE ? header.bytes - done : PIECE;
    if (!first && !receive_all(comm->previous, piece, size)) return fail(comm, REMOTE_ERROR);
    if (!last && !send_all(comm->next, piece, size)) return fail(comm, REMOTE_ERROR);
  }
  return SUCCESS;
}

/* Only what the warm-up needs: the sum of one float32. */
int ncclAllReduce(const float *source, float *target, size_t count, int type, int operation,
                  Comm *comm, void *stream) {
  if (count != 1 || type != FLOAT32 || operation != SUM) return INVALID_ARGUMENT;
  Header header = {ALL_REDUCE, 0, sizeof(float)};
  float passing = *source, sum = *source;
  for (int step = 1, error; step < comm->size; step++) {
    if (!send_all(comm->next, &header, sizeof header) ||
        !send_all(comm->next, &passing, sizeof passing))
      return fail(comm, REMOTE_ERROR);
    if ((error = expect(comm, &header))) return error;
    if (!receive_all(comm->previous, &passing, sizeof passing)) return fail(comm, REMOTE_ERROR);
    sum += passing;
  }
  *target = sum;
  return SUCCESS;
}

int ncclCommAbort(Comm *comm) {
  close(comm->previous);
  close(comm->next);
  free(comm);
  return SUCCESS;
}

int ncclCommDestroy(Comm *comm) { return ncclCommAbort(comm); }

int ncclCommGetAsyncError(Comm *comm, int *error) { return *error = SUCCESS; }

int ncclGetVersion(int *version) {
  *version = 22907;
  return SUCCESS;
}

const char *ncclGetErrorString(int error) {
  switch (error) {
    case SUCCESS: return "no error";
    case SYSTEM_ERROR: return "cannot listen on NCCL_SOCKET_IFNAME";
    case INVALID_ARGUMENT: return "invalid argument";
    case REMOTE_ERROR: return "remote process exited or there was a network error";
    default: return "invalid usage: unsupported call, or ranks disagree about a collective";
  }
}

/* vLLM looks these up when it loads the library, but weight transfer never calls them. */
#define UNSUPPORTED(name) int name() { return INVALID_USAGE; }
UNSUPPORTED(ncclReduce)
UNSUPPORTED(ncclAllGather)
UNSUPPORTED(ncclReduceScatter)
UNSUPPORTED(ncclSend)
UNSUPPORTED(ncclRecv)
UNSUPPORTED(ncclGroupStart)
UNSUPPORTED(ncclGroupEnd)
UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommWindowRegister)
UNSUPPORTED(ncclCommWindowDeregister)
