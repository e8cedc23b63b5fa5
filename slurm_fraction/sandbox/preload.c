/* Preloaded into everything in a sandbox, to keep it away from the network and the host's own Slurm. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Programs such as Snakemake drop every SLURM_ variable, and Slurm would then read /etc/slurm.
 * This library lies in the sandbox's lib directory. */
__attribute__((constructor)) static void name_the_configuration(void)
{
	char conf[PATH_MAX];
	Dl_info self;

	if (getenv("SLURM_CONF_SERVER") || !dladdr(name_the_configuration, &self))
		return;
	int root_length = strrchr(self.dli_fname, '/') - self.dli_fname - strlen("/lib");
	snprintf(conf, sizeof conf, "%.*s/etc/slurm.conf", root_length, self.dli_fname);
	setenv("SLURM_CONF", conf, 0);
}

/* Slurm listens either on every interface or on the address of the host's own name. */
int gethostname(char *name, size_t size)
{
	static const char host[] = "localhost";

	if (size < sizeof(host)) {
		errno = ENAMETOOLONG;
		return -1;
	}
	memcpy(name, host, sizeof(host));
	return 0;
}

/* Slurm asks with AI_ADDRCONFIG, which finds nothing, not even 127.0.0.1, on a host with no network.
 * Such a host may have no /etc/hosts either. */
int getaddrinfo(const char *node, const char *service, const struct addrinfo *hints, struct addrinfo **found)
{
	__typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
	struct addrinfo relaxed;

	if (hints && hints->ai_family == AF_INET) {
		relaxed = *hints;
		relaxed.ai_flags &= ~AI_ADDRCONFIG;
		hints = &relaxed;
	}
	int error = real(node, service, hints, found);
	return error && node && !strcmp(node, "localhost") ? real("127.0.0.1", service, hints, found) : error;
}
