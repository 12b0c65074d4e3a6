/* For LD_PRELOAD: once `countdown` is set to N, the process is killed before its Nth file operation. */
#define _GNU_SOURCE
#include <dlfcn.h>

/* Its header would declare the functions below with their real types. */
int raise(int);
int kill(int, int);
int snprintf(char *, unsigned long, const char *, ...);
long readlink(const char *, char *, unsigned long);
int countdown;
/* For native writers, which use more calls, and whose threads write to pipes all the time. */
int is_native;
/* A process that is killed first, such as the agent. */
int other_victim;

static void die(void) {
  if (other_victim) kill(other_victim, 9);
  raise(9);
}

static int is_a_file(int descriptor) {
  char link[32], target[2] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, target, 2) == 2 && target[0] == '/';
}

/* None of these has more than six arguments, each of which fits a register. */
#define COUNTED(name, counts)                                          \
  long name(long a, long b, long c, long d, long e, long f) {          \
    long (*real)(long, long, long, long, long, long) = dlsym(RTLD_NEXT, #name); \
    if (countdown > 0 && (counts) && --countdown == 0) die();          \
    return real(a, b, c, d, e, f);                                     \
  }
#define WRITES(flags) ((flags) & 3)

COUNTED(open, WRITES(b))
COUNTED(open64, WRITES(b))
COUNTED(fopen, *(char *)b == 'w')
COUNTED(fopen64, *(char *)b == 'w')
COUNTED(openat, is_native && WRITES(c))
COUNTED(write, !is_native || is_a_file(a))
COUNTED(writev, !is_native || is_a_file(a))
COUNTED(pwrite, is_native)
COUNTED(pwrite64, is_native)
COUNTED(fflush, is_native)
COUNTED(fclose, is_native)
COUNTED(fsync, is_native)
COUNTED(ftruncate, is_native)
COUNTED(ftruncate64, is_native)
COUNTED(sendfile64, 1)
COUNTED(rename, 1)
COUNTED(renameat, 1)
COUNTED(link, 1)
COUNTED(linkat, 1)
COUNTED(symlink, 1)
COUNTED(unlink, 1)
COUNTED(unlinkat, 1)
COUNTED(mkdir, 1)
COUNTED(rmdir, 1)
