/* Preloaded into tasks. As under ConstrainDevices, the file of a GPU that a task was not given is unreadable. */
#include "link.h"

static int withheld(const char *path)
{
	int saved = errno, minor, refused = 0;
	if (starts_with(path, root) && sscanf(path + strlen(root), "/dev/%*[^/]/nvidia%d", &minor) == 1)
		refused = ask(ONCE, NULL, "slurm.may_open" FS "%d", minor) == EPERM;
	errno = refused ? EPERM : saved;
	return refused;
}

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

int access(const char *path, int mode) { return mode && withheld(path) ? -1 : REAL(access)(path, mode); }
int eaccess(const char *path, int mode) { return mode && withheld(path) ? -1 : REAL(eaccess)(path, mode); }

int faccessat(int directory, const char *path, int mode, int flags)
{
	return mode && withheld(path) ? -1 : REAL(faccessat)(directory, path, mode, flags);
}
