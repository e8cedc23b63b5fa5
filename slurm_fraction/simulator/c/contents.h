/* What a process has written to its GPUs' memory, as a list of writes from the oldest to the newest.
 *
 * Filling any number of bytes thus costs the host nothing, and a copy costs its own size. */
#include <pthread.h>

/* Memory that nobody has written is not zero on a real GPU either. */
enum { UNWRITTEN = 0xa5 };

static struct write {
	struct write *next;
	uintptr_t context;
	u64 start, end;
	/* The bytes repeat from `start` to `end`. */
	size_t period;
	unsigned char bytes[];
} *writes;
static pthread_mutex_t writing = PTHREAD_MUTEX_INITIALIZER;

/* Drops a context's writes that lie wholly in a range, and then appends `newest` unless that is NULL. */
static void replace_writes(uintptr_t context, u64 start, u64 end, struct write *newest)
{
	pthread_mutex_lock(&writing);
	struct write **link = &writes, *each;
	while ((each = *link))
		if (each->context == context && start <= each->start && each->end <= end) {
			*link = each->next;
			free(each);
		} else {
			link = &each->next;
		}
	*link = newest;
	pthread_mutex_unlock(&writing);
}

/* Fails only if the host has no room. */
static int write_contents(uintptr_t context, u64 start, size_t size, const void *bytes, size_t period)
{
	struct write *newest = malloc(sizeof *newest + period);
	if (!newest)
		return -1;
	*newest = (struct write){.context = context, .start = start, .end = start + size, .period = period};
	memcpy(newest->bytes, bytes, period);
	replace_writes(context, start, newest->end, newest);
	return 0;
}

static void read_contents(unsigned char *out, u64 start, size_t size)
{
	memset(out, UNWRITTEN, size);
	pthread_mutex_lock(&writing);
	for (struct write *each = writes; each; each = each->next) {
		u64 at = start > each->start ? start : each->start;
		u64 end = start + size < each->end ? start + size : each->end;
		while (at < end) {
			size_t offset = (at - each->start) % each->period;
			size_t length = each->period - offset < end - at ? each->period - offset : end - at;
			memcpy(out + (at - start), each->bytes + offset, length);
			at += length;
		}
	}
	pthread_mutex_unlock(&writing);
}
