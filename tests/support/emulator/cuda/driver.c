// A stand-in for libcuda, enough to see that our calls get through cuda-python with the right arguments.
// "Device" memory is the host's, and a launch writes what it was given to the address in its first argument.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef void* Handle;
static int held, capturing, spoiled, graph_launches;
static __thread Handle current;

static int make(Handle* handle) { return *handle = malloc(1), ++held, 0; }
static int drop(Handle handle) { return free(handle), --held, 0; }
int resources_held(void) { return held; }
int graphs_launched(void) { return graph_launches; }

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
  Dl_info self;
  dladdr((void*)make, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  if (status) *status = !*function;
  return 0;
}
int cuGetExportTable(const void** table, const void* id) { return 801; }  // NVRTC asks for this
int cuInit(unsigned flags) { return getenv("NO_DEVICE") ? 100 : 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int length, int device) { return strncpy(name, "Stand-in", length), 0; }
int cuDeviceTotalMem(size_t* bytes, int device) { return *bytes = 1ul << 34, 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = which == 75 ? 8 : which == 76 ? 9 : 24, 0; }
int cuDevicePrimaryCtxRetain(Handle* context, int device) { return make(context); }
int cuDevicePrimaryCtxRelease(int device) { return drop(0); }
int cuCtxSetCurrent(Handle context) { return current = context, 0; }
int cuCtxGetCurrent(Handle* context) { return *context = current, 0; }
int cuStreamCreate(Handle* stream, unsigned flags) { return current ? make(stream) : 201; }
int cuStreamDestroy(Handle stream) { return drop(stream); }
int cuCtxSynchronize(void) { return (spoiled = capturing) ? 900 : 0; }  // waiting for the device spoils a capture
int cuStreamSynchronize(Handle stream) { return 0; }
int cuMemGetInfo(size_t* free, size_t* total) { return *free = 1ul << 33, *total = 1ul << 34, 0; }
int cuMemAlloc(void** address, size_t size) { return size >> 34 ? 2 : (*address = malloc(size), ++held, 0); }
int cuMemFree(void* address) { return drop(address); }
int cuMemHostAlloc(void** address, size_t size, unsigned flags) { return cuMemAlloc(address, size); }
int cuMemFreeHost(void* address) { return drop(address); }
int cuMemsetD8Async(void* to, unsigned char value, size_t size, Handle stream) { return memset(to, value, size), 0; }
int cuMemcpyHtoDAsync(void* to, void* from, size_t size, Handle stream) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoHAsync(void* to, void* from, size_t size, Handle stream) { return memcpy(to, from, size), 0; }
int cuModuleLoadData(Handle* module, const char* image) { return memcmp(image, "\177ELF", 4) ? 200 : make(module); }
int cuModuleUnload(Handle module) { return drop(module); }
int cuModuleGetFunction(Handle* function, Handle module, const char* name) { return *function = module, 0; }
int cuFuncSetAttribute(Handle function, int which, int value) { return which != 8; }
int cuEventCreate(Handle* event, unsigned flags) { return make(event); }
int cuEventDestroy(Handle event) { return drop(event); }
int cuEventRecord(Handle event, Handle stream) { return 0; }
int cuStreamWaitEvent(Handle stream, Handle event, unsigned flags) { return !stream || !event; }
int cuEventSynchronize(Handle event) { return 0; }
int cuStreamBeginCapture(Handle stream, int mode) { return capturing++ || mode != 1; }
int cuStreamEndCapture(Handle stream, Handle* graph) { return capturing = 0, spoiled ? (spoiled = 0, 901) : make(graph); }
int cuGraphDestroy(Handle graph) { return drop(graph); }
int cuGraphInstantiateWithFlags(Handle* executable, Handle graph, uint64_t flags) { return make(executable); }
int cuGraphExecDestroy(Handle executable) { return drop(executable); }
int cuGraphUpload(Handle executable, Handle stream) { return !executable; }
int cuGraphLaunch(Handle executable, Handle stream) { return ++graph_launches, 0; }

// A reserved range faults until it is mapped and given access, as on a GPU.
#define GRANULE (2 << 20)
static void* no_access(void* address, size_t size) {
  return mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1, 0);
}
int cuMemGetAllocationGranularity(size_t* size, const int* properties, int option) { return *size = GRANULE, option; }
int cuMemAddressReserve(void** address, size_t size, size_t alignment, void* wanted, uint64_t flags) {
  return size % GRANULE ? 1 : (*address = no_access(0, size), ++held, 0);
}
int cuMemAddressFree(void* address, size_t size) { return --held, munmap(address, size) != 0; }
int cuMemCreate(Handle* memory, size_t size, const int* properties, uint64_t flags) {
  int is_pinned_on_device = properties[0] == 1 && properties[2] == 1 && properties[3] == 0;
  return !is_pinned_on_device ? 1 : size >> 34 ? 2 : make(memory);
}
int cuMemRelease(Handle memory) { return drop(memory); }
int cuMemMap(void* address, size_t size, size_t offset, Handle memory, uint64_t flags) { return ++held, !memory; }
int cuMemUnmap(void* address, size_t size) { return --held, no_access(address, size) != address; }
int cuMemSetAccess(void* address, size_t size, const int* access, size_t count) {
  if (count != 1 || access[0] != 1 || access[2] != 3) return 1;  // on the device, to read and write
  return mprotect(address, size, PROT_READ | PROT_WRITE) ? 1 : (memset(address, 0xff, size), 0);
}

int cuLaunchKernel(Handle function, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, Handle stream, void** arguments, void** extra) {
  double seen[] = {blocks * by * bz, threads * ty * tz, shared, (uintptr_t)stream, *(int64_t*)arguments[1], *(float*)arguments[2]};
  memcpy(*(void**)arguments[0], seen, sizeof seen);
  return extra != 0;
}
