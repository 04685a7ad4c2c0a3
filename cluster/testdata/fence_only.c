// This library wraps libpmix, and acts as a launcher that passes values between ranks only in a fence that
// collects them. Flux's is such a launcher. It also aborts a process that finalizes the library while another
// thread is in it.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pmix.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static atomic_bool collecting, collected, blocked;
static pmix_op_cbfunc_t callback;

static void fenced(pmix_status_t status, void *data) {
	collected = collecting && status == PMIX_SUCCESS;
	callback(status, data);
}

pmix_status_t PMIx_Fence_nb(const pmix_proc_t procs[], size_t nprocs, const pmix_info_t info[], size_t ninfo,
                            pmix_op_cbfunc_t done, void *data) {
	__typeof__(PMIx_Fence_nb) *real = dlsym(RTLD_NEXT, "PMIx_Fence_nb");
	collecting = ninfo == 1 && strcmp(info->key, PMIX_COLLECT_DATA) == 0 && info->value.data.flag;
	callback = done;
	return real(procs, nprocs, info, ninfo, fenced, data);
}

pmix_status_t PMIx_Fence(const pmix_proc_t procs[], size_t nprocs, const pmix_info_t info[], size_t ninfo) {
	__typeof__(PMIx_Fence) *real = dlsym(RTLD_NEXT, "PMIx_Fence");
	blocked = true;
	pmix_status_t status = real(procs, nprocs, info, ninfo);
	blocked = false;
	return status;
}

pmix_status_t PMIx_Finalize(const pmix_info_t info[], size_t ninfo) {
	__typeof__(PMIx_Finalize) *real = dlsym(RTLD_NEXT, "PMIx_Finalize");
	if (blocked)
		abort();
	return real(info, ninfo);
}

pmix_status_t PMIx_Get(const pmix_proc_t *proc, const char key[], const pmix_info_t info[], size_t ninfo,
                       pmix_value_t **value) {
	__typeof__(PMIx_Get) *real = dlsym(RTLD_NEXT, "PMIx_Get");
	if (strncmp(key, "weft.", 5) != 0)
		return real(proc, key, info, ninfo, value);
	if (!collected)
		return PMIX_ERR_NOT_SUPPORTED;
	// The server on this host must answer by itself.
	pmix_info_t immediate = {.key = PMIX_IMMEDIATE, .value = {.type = PMIX_BOOL, .data.flag = true}};
	return real(proc, key, &immediate, 1, value);
}
