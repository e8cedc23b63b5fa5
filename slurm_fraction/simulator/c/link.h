/* The line to the simulator's daemon, which holds all state and makes every decision.
 *
 * Both directions carry frames: a 32-bit code, a 32-bit length, and text whose fields are divided by FS.
 * A request is the caller's CUDA variables, RS, an operation and its arguments. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define FS "\x1f"
#define RS "\x1e"
#define NO_DAEMON (-1)
#define TOKEN_SIZE 64

typedef unsigned long long u64;

/* Every stand-in lies one directory below the root, so it needs no variable to find it. */
static char root[PATH_MAX];

__attribute__((constructor)) static void find_root(void)
{
	int saved = errno;
#ifdef PROGRAM
	const char *self = "/proc/self/exe";
#else
	Dl_info info;
	const char *self = dladdr(root, &info) ? info.dli_fname : "";
#endif
	if (realpath(self, root))
		for (int level = 0; level < 2 && strrchr(root, '/'); level++)
			*strrchr(root, '/') = 0;
	errno = saved;
}

static int starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

static int socket_address(struct sockaddr_un *address, const char *directory, const char *name)
{
	*address = (struct sockaddr_un){.sun_family = AF_UNIX};
	size_t room = sizeof address->sun_path;
	return (size_t)snprintf(address->sun_path, room, "%s/%s", directory, name) < room ? 0 : -1;
}

static int connect_to(const char *directory, const char *name)
{
	struct sockaddr_un address;
	if (socket_address(&address, directory, name))
		return -1;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	while (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address))
		if (errno != EINTR) {
			close(fd);
			return -1;
		}
	return fd;
}

/* Goes through a descriptor, because the root may be too deep for a socket address. */
static int dial(void)
{
	char alias[40];
	int directory = open(root, O_PATH | O_CLOEXEC);
	if (directory < 0)
		return -1;
	sprintf(alias, "/proc/self/fd/%d", directory);
	int fd = connect_to(alias, "driver.sock");
	close(directory);
	return fd;
}

static int transfer(int fd, void *data, size_t size, int sending)
{
	for (char *at = data; size;) {
		ssize_t done = sending ? send(fd, at, size, MSG_NOSIGNAL) : recv(fd, at, size, 0);
		if (done > 0)
			at += done, size -= done;
		else if (!done || errno != EINTR)
			return -1;
	}
	return 0;
}

static int vtell(int fd, const char *format, va_list arguments)
{
	char *frame;
	size_t size;
	int32_t head[2] = {0};
	FILE *out = open_memstream(&frame, &size);
	fwrite(head, sizeof head, 1, out);
	for (char **entry = environ; entry && *entry; entry++)
		if (starts_with(*entry, "CUDA_") || starts_with(*entry, "SIMULATED_GPU_"))
			fprintf(out, "%s" FS, *entry);
	fputs(RS, out);
	vfprintf(out, format, arguments);
	fclose(out);
	head[1] = size - sizeof head;
	memcpy(frame, head, sizeof head);
	int result = transfer(fd, frame, size, 1);
	free(frame);
	return result;
}

/* Returns the next frame's code. Its text, which the caller frees, goes to `text` unless that is NULL. */
static int hear(int fd, char **text)
{
	int32_t head[2];
	if (transfer(fd, head, sizeof head, 0))
		head[0] = NO_DAEMON, head[1] = 0;
	char *body = calloc(head[1] + 1, 1);
	if (transfer(fd, body, head[1], 0))
		head[0] = NO_DAEMON;
	if (text)
		*text = body;
	else
		free(body);
	return head[0];
}

/* One request and its reply: on the line `fd`, or with ONCE on a line of its own. */
#define ONCE (-2)
static int vask(int fd, char **text, const char *format, va_list arguments)
{
	int line = fd == ONCE ? dial() : fd;
	int code = hear(vtell(line, format, arguments) ? -1 : line, text);
	if (fd == ONCE && line >= 0)
		close(line);
	return code;
}

static int ask(int fd, char **text, const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	int code = vask(fd, text, format, arguments);
	va_end(arguments);
	return code;
}

static char *next_field(char **rest)
{
	return *rest ? strsep(rest, FS) : "";
}

static u64 next_number(char **rest)
{
	return strtoull(next_field(rest), NULL, 10);
}

/* The body of a library function: asks through the library's own `call` and, on success, runs `unpack`, in
 * which NEXT is the reply's next number. */
#define NEXT next_number(&rest)
#define ANSWER(unpack, ...)                          \
	char *text;                                  \
	int code = call(&text, __VA_ARGS__);         \
	__attribute__((unused)) char *rest = text;   \
	if (!code) {                                 \
		unpack;                              \
	}                                            \
	free(text);                                  \
	return code

/* The vendor's default lies in /tmp, where sandboxes would meet each other and the host's own MPS. */
static const char *pipe_directory(void)
{
	static char fallback[PATH_MAX + 8];
	const char *chosen = getenv("CUDA_MPS_PIPE_DIRECTORY");
	if (chosen && *chosen)
		return chosen;
	sprintf(fallback, "%s/mps", root);
	return fallback;
}

/* Fetches the token that proves a visit to an MPS control socket, or "" when nothing listens there.
 * File permissions decide who gets one, and a stopped daemon keeps its caller waiting. */
static void knock(char token[TOKEN_SIZE])
{
	int fd = connect_to(pipe_directory(), "control");
	if (fd < 0 || transfer(fd, token, TOKEN_SIZE, 0))
		token[0] = 0;
	token[TOKEN_SIZE - 1] = 0;
	if (fd >= 0)
		close(fd);
}
