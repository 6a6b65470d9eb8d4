// Just enough of libcuda and libcudart for ExecuTorch's CUDA delegate, on one thread.
//
// Device memory is host memory, filled with 0xFF (NaN as a float) so that reading what was never written shows.
// Work is done at once or, while a stream is captured, kept for the graph. Python runs the kernels.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <vector>

using Work = std::function<bool()>;
using Graph = std::vector<Work>;
// Reads a launch's arguments and returns a ticket for it, or -1.
using Prepare = int (*)(const void* image, const char* name, unsigned x, unsigned y, unsigned z, void** arguments);
// Runs a ticket, and returns 1 if that went well. The ticket -1 announces a graph.
using Run = int (*)(int ticket);

namespace {
struct Function {
  const void* image;
  std::string name;
};

Prepare prepare = nullptr;
Run run = nullptr;
Graph* capturing = nullptr;
auto& allocations = *new std::map<const char*, size_t>;  // Never destroyed: the runtime frees memory at exit.

int setting(const char* name) { return std::atoi(std::getenv(name)); }

template <typename Handle>
cudaError_t make_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(&allocations);  // Any address will do.
  return cudaSuccess;
}

cudaError_t enqueue(Work work) {
  if (!capturing) return work() ? cudaSuccess : cudaErrorLaunchFailure;
  capturing->push_back(work);
  return cudaSuccess;
}

cudaError_t wait() { return capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess; }

template <typename Signature>
Signature* python(const char* name) { return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name)); }

void start_interpreter() {
  int state = python<int()>("PyGILState_Ensure")();
  python<int(const char*)>("PyRun_SimpleString")("import cuda_rig.launches");
  python<void(int)>("PyGILState_Release")(state);
}
}  // namespace

extern "C" {

void rig_set_callbacks(Prepare first, Run second) { prepare = first, run = second; }
bool rig_holds(const char* first, const char* last) {
  auto block = allocations.upper_bound(first);
  return block-- != allocations.begin() && last < block->first + block->second;
}

// The device.
CUresult cuInit(unsigned) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { *version = setting("RIG_VERSION"); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int) { *device = 0; return CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? setting("RIG_SM") / 10
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? setting("RIG_SM") % 10
                                                                       : attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
  return CUDA_SUCCESS;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), 0));
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  properties->major = setting("RIG_SM") / 10;
  properties->minor = setting("RIG_SM") % 10;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceCount(int* count) { *count = 1; return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { *device = 0; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return wait(); }
CUresult cuGetErrorString(CUresult, const char** text) { *text = "the stand-in driver failed"; return CUDA_SUCCESS; }

// Memory. What a graph allocates stays for its replays.
cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (posix_memalign(pointer, 256, size + 1) != 0) return cudaErrorMemoryAllocation;
  std::memset(*pointer, 0xFF, size);
  allocations[static_cast<char*>(*pointer)] = size;
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  if (capturing) return cudaSuccess;
  if (pointer && !allocations.erase(static_cast<char*>(pointer))) return cudaErrorInvalidValue;
  std::free(pointer);
  return cudaSuccess;
}
cudaError_t cudaMallocHost(void** pointer, size_t size) { *pointer = std::malloc(size); return cudaSuccess; }
cudaError_t cudaFreeHost(void* pointer) { std::free(pointer); return cudaSuccess; }
cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t) { return cudaMalloc(pointer, size); }
cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t size, cudaMemPool_t, cudaStream_t) {
  return cudaMalloc(pointer, size);
}
cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }
cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps*) { return make_handle(pool); }
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaDeviceGraphMemTrim(int) { return cudaSuccess; }
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  std::memmove(to, from, size);
  return wait();
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t) {
  return enqueue([=] { std::memmove(to, from, size); return true; });
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  return enqueue([=] { std::memset(to, value, size); return true; });
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  *attributes = {};
  attributes->type = rig_holds(address, address - 1) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

// Streams and events.
cudaError_t cudaStreamCreate(cudaStream_t* stream) { return make_handle(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return make_handle(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetDevice(cudaStream_t, int* device) { return cudaGetDevice(device); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return make_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return make_handle(event); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }

// Graphs.
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { capturing = new Graph; return cudaSuccess; }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = reinterpret_cast<cudaGraph_t>(capturing);
  capturing = nullptr;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t) {
  if (run) run(-1);
  for (auto& work : *reinterpret_cast<Graph*>(runnable)) {
    if (!work()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { *count = 0; return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

// Kernels. A module is the address of its fatbin.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = reinterpret_cast<CUmodule>(const_cast<void*>(image));
  return std::memcmp(image, "\x50\xED\x55\xBA", 4) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(new Function{module, name});
  return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned, unsigned, unsigned, unsigned,
                        CUstream, void** arguments, void**) {
  if (!x || !y || !z || y > 65535 || z > 65535) return CUDA_ERROR_INVALID_VALUE;
  if (!prepare) start_interpreter();
  auto function = reinterpret_cast<Function*>(handle);
  int ticket = prepare ? prepare(function->image, function->name.c_str(), x, y, z, arguments) : -1;
  bool ran = ticket >= 0 && enqueue([=] { return run(ticket) == 1; }) == cudaSuccess;
  return ran ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, 0, 0, 0, 0, nullptr,
                        arguments, extra);
}

}  // extern "C"
