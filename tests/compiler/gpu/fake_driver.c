/* The part of libcuda that framejit calls, checked against the real header. Tests set the two hooks. */
#include <cuda.h>
#include <stdint.h>

intptr_t (*on_load)(const void *image, const char *name);
int (*on_launch)(CUfunction, CUcontext, unsigned programs, unsigned threads, unsigned shared, CUstream, void **params);
int shared_bytes_allowed;

static _Thread_local CUcontext stack[8];
static _Thread_local int depth;

CUresult cuInit(unsigned flags) { return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS; }

CUresult cuGetErrorString(CUresult error, const char **text)
{
    *text = error == CUDA_ERROR_ASSERT ? "device-side assert triggered" : "invalid call";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return CUDA_SUCCESS;
}

/* Handles do not fit 32 bits, so that a wrong signature shows. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    *context = (CUcontext)((intptr_t)1 << 40 | device);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    stack[++depth] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    *context = stack[depth--];
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    *module = (CUmodule)image;
    return stack[depth] ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    *function = (CUfunction)on_load(module, name);
    return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    shared_bytes_allowed = value;
    return attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *version)
{
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    *stream = (CUstream)((intptr_t)1 << 43);
    return stack[depth] && flags == CU_STREAM_NON_BLOCKING ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra)
{
    unsigned others = config->gridDimY * config->gridDimZ * config->blockDimY * config->blockDimZ;
    if (!config->gridDimX || others != 1 || config->numAttrs || extra)
        return CUDA_ERROR_INVALID_VALUE;
    return on_launch(function, stack[depth], config->gridDimX, config->blockDimX, config->sharedMemBytes,
                     config->hStream, params);
}
