/* Stand-in for nvidia-smi, nvidia-cuda-mps-control and nvidia-cuda-mps-server, by the name it is called under.
 *
 * The simulator reads the arguments and writes the replies. What must be real is done here: an MPS daemon
 * and its servers are processes, with sockets and logs made under their own uid. */
#define PROGRAM
#include "link.h"
#include <grp.h>
#include <poll.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#define SERVER "nvidia-cuda-mps-server"

/* Replies to "mps.main" that are not exit codes, and the orders that a daemon takes. See mps*.py. */
enum { BE_DAEMON = 1000, BE_CLIENT };
enum { LISTEN = 1, CLOSE, SPAWN, LOG, READY, EXIT };
enum { LONGEST_PIPE_DIRECTORY = 87, MAX_SOCKETS = 1024, LINE = 0, INPUT = 1, FIRST_SOCKET = 2 };

static struct pollfd watched[MAX_SOCKETS];
static struct { char *directory, token[TOKEN_SIZE]; } doors[MAX_SOCKETS];
static int watching = FIRST_SOCKET, lock = -1, ready = -1;
static char *pipes, *logs;

static char *join(const char *first, const char *between, const char *second)
{
	char *both;
	if (asprintf(&both, "%s%s%s", first, between, second) < 0)
		abort();
	return both;
}

/* The path of `name` in `directory`, good until the next call. */
static const char *in(const char *directory, const char *name)
{
	static char path[2 * PATH_MAX];
	snprintf(path, sizeof path, "%s/%s", directory, name);
	return path;
}

/* A benchmark that has made the file "programs.cpu" gets each program's name and CPU time in it. */
__attribute__((destructor)) static void report_cpu_time(void)
{
	struct timespec used;
	int fd = open(in(root, "programs.cpu"), O_WRONLY | O_APPEND);
	if (fd >= 0 && !clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used))
		dprintf(fd, "%s %ld.%09ld\n", program_invocation_short_name, (long)used.tv_sec, used.tv_nsec);
}

static int show(int code, char *reply)
{
	fputs(next_field(&reply), stdout);
	fflush(stdout);
	fputs(next_field(&reply), stderr);
	return code;
}

/* The socket gets its name only once it listens. By the time that the vendor's "control" appears, its daemon
 * already takes commands through "control_privileged". */
static int bind_to(const char *directory, const char *name)
{
	struct sockaddr_un address, unfinished;
	if (socket_address(&address, directory, name) || socket_address(&unfinished, directory, ".new"))
		return -1;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	unlink(unfinished.sun_path);
	if (bind(fd, (struct sockaddr *)&unfinished, sizeof unfinished) || listen(fd, 512) ||
	    chmod(unfinished.sun_path, 0666) || rename(unfinished.sun_path, address.sun_path)) {
		close(fd);
		return -1;
	}
	return fd;
}

static void open_door(const char *directory, const char *token)
{
	mkdir(directory, 0777);
	int fd = watching < MAX_SOCKETS ? bind_to(directory, "control") : -1;
	if (fd < 0)
		return;
	doors[watching].directory = strdup(directory);
	strncpy(doors[watching].token, token, TOKEN_SIZE - 1);
	watched[watching++] = (struct pollfd){fd, POLLIN};
}

static void close_door(const char *directory)
{
	for (int i = FIRST_SOCKET; i < watching; i++)
		if (!strcmp(doors[i].directory, directory)) {
			close(watched[i].fd);
			free(doors[i].directory);
			watched[i] = watched[--watching];
			doors[i] = doors[watching];
			unlink(in(directory, "control"));
			rmdir(directory);
			return;
		}
}

/* The daemon finds the server's program through PATH. The line is its input, so the simulator sees it end. */
static void spawn_server(const char *key, const char *uid)
{
	if (fork())
		return;
	int line = dial();
	if (!ask(line, NULL, "mps.server_forked" FS "%s", key) && dup2(line, 0) == 0)
		execlp(SERVER, SERVER, key, uid, NULL);
	_exit(1);
}

/* A server does nothing but exist, until the simulator hangs up on it. */
static int be_server(const char *key, uid_t uid)
{
	if (uid != geteuid() && !geteuid() && (setgroups(0, NULL) || setuid(uid)))
		return 1;
	if (!ask(0, NULL, "mps.server" FS "%s", key))
		hear(0, NULL);
	return 0;
}

static void write_log(const char *subdirectory, const char *name, const char *text)
{
	/* In the foreground the vendor's daemon writes no log files. */
	if (ready < 0) {
		dprintf(1, "%s\n", text);
		return;
	}
	char *directory = join(logs, "/", subdirectory);
	if (*subdirectory)
		mkdir(directory, 0755);
	int fd = open(in(directory, name), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0644);
	if (fd >= 0) {
		dprintf(fd, "%s\n", text);
		close(fd);
	}
	free(directory);
}

static void tell(const char *format, ...)
{
	va_list arguments;
	va_start(arguments, format);
	vtell(watched[LINE].fd, format, arguments);
	va_end(arguments);
}

static void obey(void)
{
	char *text;
	int order = hear(watched[LINE].fd, &text);
	char *rest = text, *first = next_field(&rest), *second = next_field(&rest);
	switch (order) {
	case LISTEN:
		open_door(first, second);
		break;
	case CLOSE:
		close_door(first);
		break;
	case SPAWN:
		spawn_server(first, second);
		break;
	case LOG:
		write_log(first, second, next_field(&rest));
		break;
	case READY:
		show(0, first);
		if (ready >= 0) {
			int null = open("/dev/null", O_RDWR);
			for (int fd = 0; fd < 3; fd++)
				dup2(null, fd);
			close(null);
			send(ready, "", 1, MSG_NOSIGNAL);
		}
		break;
	case EXIT:
		/* The sockets stay behind, as the vendor's do. */
		unlink(in(pipes, "nvidia-cuda-mps-control.pid"));
		unlink(in(pipes, "log"));
		while (wait(NULL) > 0 || errno == EINTR)
			;
		close(lock);
		exit(0);
	default:
		exit(1);
	}
	tell("mps.done");
	free(text);
}

static char *read_file(const char *path)
{
	char *text = NULL;
	size_t size;
	FILE *file = fopen(path, "re");
	if (!file) {
		fprintf(stderr, "Error: cannot read %s: %s\n", path, strerror(errno));
		exit(1);
	}
	return getdelim(&text, &size, 0, file) < 0 ? "" : text;
}

static void detach(void)
{
	int ends[2];
	char byte;
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		exit(1);
	if (fork()) {
		close(ends[1]);
		exit(read(ends[0], &byte, 1) == 1 ? 0 : 1);
	}
	close(ends[0]);
	ready = ends[1];
	setsid();
}

static void claim_pipe_directory(void)
{
	if (strlen(pipes) > LONGEST_PIPE_DIRECTORY)
		exit(1);
	umask(0);
	mkdir(pipes, 0777);
	lock = open(in(pipes, "control_lock"), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
	if (lock < 0)
		exit(1);
	if (flock(lock, LOCK_EX | LOCK_NB)) {
		puts("An instance of this daemon is already running");
		exit(1);
	}
	close(bind_to(pipes, "control_privileged"));
	chmod(in(pipes, "control_privileged"), 0755);
	mkfifo(in(pipes, "log"), 0777);
	int fd = open(in(pipes, "nvidia-cuda-mps-control.pid"), O_WRONLY | O_CREAT | O_TRUNC, 0666);
	dprintf(fd, "%d\n", getpid());
	close(fd);
}

static int be_daemon(char *plan, const char *arguments)
{
	int background = next_number(&plan), reads_input = next_number(&plan);
	char *file = next_field(&plan), *config = *file ? read_file(file) : "", *reply;
	pipes = strdup(pipe_directory());
	logs = getenv("CUDA_MPS_LOG_DIRECTORY") ?: join(root, "/", "mps");
	if (background)
		detach();
	signal(SIGCHLD, SIG_IGN);
	claim_pipe_directory();
	watched[LINE] = (struct pollfd){dial(), POLLIN};
	watched[INPUT] = (struct pollfd){reads_input ? 0 : -1, POLLIN};
	int code = ask(watched[LINE].fd, &reply, "mps.daemon" FS "%s" FS "%s%s", pipes, config, arguments);
	if (code)
		return show(1, reply);
	for (;;) {
		char input[256] = "";
		if (poll(watched, watching, -1) < 0)
			continue;
		if (watched[INPUT].revents && (read(0, input, sizeof input - 1) <= 0 || starts_with(input, "quit"))) {
			watched[INPUT].fd = -1;
			tell("mps.stop");
		}
		for (int i = FIRST_SOCKET; i < watching; i++) {
			int visitor = watched[i].revents ? accept(watched[i].fd, NULL, NULL) : -1;
			if (visitor >= 0) {
				transfer(visitor, doors[i].token, TOKEN_SIZE, 1);
				close(visitor);
			}
		}
		if (watched[LINE].revents)
			obey();
	}
}

static int be_client(char *plan, const char *arguments)
{
	char token[TOKEN_SIZE], *reply, *input = NULL;
	size_t size;
	knock(token);
	if (!*token) {
		fputs("Cannot find MPS control daemon process\n", stderr);
		return 1;
	}
	int line = dial(), code = 0;
	if (!next_number(&plan)) {
		code = ask(line, &reply, "mps.arguments" FS "%s%s", token, arguments);
		return show(code ? 1 : 0, reply);
	}
	while (!code && getline(&input, &size, stdin) > 0) {
		code = ask(line, &reply, "mps.input" FS "%s" FS "%s", token, input);
		show(code, reply);
	}
	return code ? 1 : 0;
}

int main(int argc, char **argv)
{
	char *arguments = "", *reply;
	if (!strcmp(basename(argv[0]), SERVER))
		return argc == 3 ? be_server(argv[1], atol(argv[2])) : 1;
	for (int i = 1; i < argc; i++)
		arguments = join(arguments, FS, argv[i]);
	int smi = !strcmp(basename(argv[0]), "nvidia-smi");
	int code = ask(ONCE, &reply, "%s%s", smi ? "smi.main" : "mps.main", arguments);
	if (code == NO_DAEMON) {
		fprintf(stderr, "%s: the simulated driver in %s is not running\n", basename(argv[0]), root);
		return 9;
	}
	if (code == BE_DAEMON)
		return be_daemon(reply, arguments);
	return code == BE_CLIENT ? be_client(reply, arguments) : show(code, reply);
}
