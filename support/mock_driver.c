// A mock libcuda.so.1, so that Triton's real launchers can run. It loads nothing and runs nothing.
#include <cuda.h>
#include <stdatomic.h>
#include <stdint.h>

// A module and its one function share a handle, which indexes this table.
static atomic_bool is_loaded[1 << 16];
static atomic_uintptr_t module_count;

// Called for each launch, if set. Returns the launch's status.
int (*on_launch)(const CUlaunchConfig *, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    if (!is_loaded[(uintptr_t)function]) return CUDA_ERROR_INVALID_HANDLE;
    return on_launch ? on_launch(config, parameters) : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = "mock driver error";
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = (CUcontext)1;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = 227 << 10;  // only shared memory is queried
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    uintptr_t handle = ++module_count;
    is_loaded[handle] = 1;
    *module = (CUmodule)handle;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    is_loaded[(uintptr_t)module] = 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
    *device = 0;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)module;
    return CUDA_SUCCESS;
}

// Triton links against these too.
static int return_success(void) { return CUDA_SUCCESS; }
#define DEFINE_STUB(name) int mock_##name(void) __asm__(#name) __attribute__((alias("return_success")));
DEFINE_STUB(cuCtxGetLimit)
DEFINE_STUB(cuCtxSetCurrent)
DEFINE_STUB(cuCtxSetLimit)
DEFINE_STUB(cuDevicePrimaryCtxRetain)
DEFINE_STUB(cuDriverGetVersion)
DEFINE_STUB(cuFuncSetAttribute)
DEFINE_STUB(cuFuncSetCacheConfig)
DEFINE_STUB(cuPointerGetAttribute)
DEFINE_STUB(cuStreamIsCapturing)
