/* For LD_PRELOAD: once `countdown` is set to N, the process is killed before its Nth file operation. */
#define _GNU_SOURCE
#include <dlfcn.h>

/* Its header would declare the functions below with their real types. */
int raise(int);
int countdown;

/* None of these has more than six arguments, each of which fits a register. */
#define COUNTED(name, counts)                                          \
  long name(long a, long b, long c, long d, long e, long f) {          \
    long (*real)(long, long, long, long, long, long) = dlsym(RTLD_NEXT, #name); \
    if (countdown > 0 && (counts) && --countdown == 0) raise(9);       \
    return real(a, b, c, d, e, f);                                     \
  }
#define WRITES(flags) ((flags) & 3)

COUNTED(open, WRITES(b))
COUNTED(open64, WRITES(b))
COUNTED(fopen, *(char *)b == 'w')
COUNTED(fopen64, *(char *)b == 'w')
COUNTED(write, 1)
COUNTED(writev, 1)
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
