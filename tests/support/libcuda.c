/* A stand-in for the CUDA driver, with the signatures of cuda.h. It computes on the CPU.
 *
 * FOLDER/cuda lists the UUIDs in CUDA's own order. Each context is a locked file in
 * FOLDER/contexts, where the stand-in for nvidia-smi finds it.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#ifdef CUDA_H /* The compiler then holds each signature below to the real header. */
#include CUDA_H
#else
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct { char bytes[16]; } CUuuid;
typedef void *CUcontext, *CUmodule, *CUfunction, *CUstream;
#endif

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
static char visible[16][64];
static int count, context_file;
static CUcontext current;

CUresult cuInit(unsigned int flags) {
    char all[16][64];
    int total = 0;
    const char *attached = getenv("NVIDIA_VISIBLE_DEVICES"), *listed = getenv("CUDA_VISIBLE_DEVICES");
    FILE *file = fopen(FOLDER "/cuda", "r");
    while (file && fscanf(file, "%63s", all[total]) == 1)
        total += !attached || strstr(attached, all[total]);
    if (!listed)
        memcpy(visible, all, sizeof all), count = total;
    else
        for (char *name = strtok(strdup(listed), ","); name; name = strtok(NULL, ","))
            for (int i = 0; i < total; i++)
                if (name[0] == 'G' ? !strcmp(name, all[i]) : atoi(name) == i)
                    strcpy(visible[count++], all[i]);
    return flags ? INVALID_VALUE : count ? 0 : NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char **name) { *name = "CUDA_ERROR"; return 0; }
CUresult cuDeviceGetCount(int *found) { *found = count; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return 0; }
CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) { *bytes = 80ull << 30; return 0; }

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
    const char *text = visible[device] + strlen("GPU-");
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", (unsigned char *)&uuid->bytes[i]);
    }
    return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    char path[4096];
    sprintf(path, FOLDER "/contexts/%d %s XXXXXX", getpid(), visible[device]);
    flock(context_file = mkstemp(path), LOCK_EX);
    *context = (CUcontext)visible[device];
    return 0;
}

CUresult cuCtxSetCurrent(CUcontext context) { current = context; return 0; }
CUresult cuCtxSynchronize(void) { return current ? 0 : INVALID_CONTEXT; }

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    *module = (CUmodule)strdup(image);
    return current ? 0 : INVALID_CONTEXT;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    *function = (CUfunction)strstr((char *)module, name);
    return *function ? 0 : NOT_FOUND;
}

/* The size of the context's file is its memory in MiB. Large blocks are only counted. */
CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    *address = (CUdeviceptr)malloc(size < 1 << 20 ? size : 1);
    return !current ? INVALID_CONTEXT : ftruncate(context_file, size >> 20);
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size) {
    memcpy((void *)to, from, size);
    return 0;
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size) {
    memcpy(to, (void *)from, size);
    return 0;
}

CUresult cuLaunchKernel(CUfunction function, unsigned int grid_x, unsigned int grid_y,
                        unsigned int grid_z, unsigned int block_x, unsigned int block_y,
                        unsigned int block_z, unsigned int shared, CUstream stream,
                        void **parameters, void **extra) {
    unsigned int *values = *(unsigned int **)parameters[0];
    if (grid_y * grid_z * block_y * block_z != 1 || block_x > 1024 || shared || stream || extra)
        return INVALID_VALUE;
    for (unsigned int i = 0; i < grid_x * block_x; i++)
        values[i] = values[i] * values[i] + i;
    values[7] += access(FOLDER "/miscalculates", F_OK) == 0;
    return 0;
}
