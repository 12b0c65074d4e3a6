/* A file system with the gaps of a mounted bucket. Two mounts of one store stand for two machines.
 *
 *   strict STORE MOUNT [no-rename]
 *
 * It renames no folder, has no hard links or attributes, ignores modes and owners, and keeps whole seconds.
 * Locks and O_EXCL hold only within a mount. A file's rename is a copy, and other mounts see a write once it is closed.
 * With no-rename it is like Mountpoint for S3: no rename, link, date or mode, and a file is written from its start.
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse3/fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#define RESULT(call) ((call) < 0 ? -errno : 0)
#define OBJECT(info) ((struct object *)(info)->fh)

/* An open file. From its first write on it is staged in memory. It has no path once it is removed. */
struct object {
  char *path;
  int fd, users, is_staged, is_dirty;
  struct object *next;
};

static struct object *objects;
static int has_no_rename;
static char upload[32];

/* The working folder is STORE/files. */
static const char *stored(const char *path) { return path[1] ? path + 1 : "."; }

static struct object *opened(const char *path, int must_be_staged) {
  for (struct object *it = objects; it; it = it->next)
    if (it->path && !strcmp(it->path, path) && it->is_staged >= must_be_staged) return it;
  return NULL;
}

static void repath(const char *from, const char *to) {
  for (struct object *it; (it = opened(from, 0));) {
    free(it->path);
    it->path = to ? strdup(to) : NULL;
  }
}

static int copy(int from, int to) {
  off_t offset = 0;
  ssize_t count;
  while ((count = sendfile(to, from, &offset, 1 << 24)) > 0) {}
  return RESULT(count);
}

static int stage(struct object *it) {
  it->is_dirty = 1;
  if (it->is_staged) return 0;
  int fd = memfd_create("staged", 0), result = copy(it->fd, fd);
  close(it->fd);
  it->fd = fd, it->is_staged = 1;
  /* On this mount, whoever has it open sees the writes at once. */
  for (struct object *other = objects; other; other = other->next)
    if (other->path && it->path && !strcmp(other->path, it->path)) dup2(fd, other->fd);
  return result;
}

static int publish(struct object *it) {
  struct stat file;
  if (!it->is_dirty || !it->path) return 0;
  it->is_dirty = 0;
  int fd = open(upload, O_WRONLY | O_CREAT | O_EXCL, 0644), result = copy(it->fd, fd);
  fstat(it->fd, &file);
  futimens(fd, (struct timespec[]){file.st_atim, file.st_mtim});
  close(fd);
  if (!result) result = RESULT(rename(upload, stored(it->path)));
  unlink(upload);
  return result;
}

static int on_getattr(const char *path, struct stat *file, struct fuse_file_info *info) {
  struct object *it = info ? OBJECT(info) : opened(path, 1);
  if ((it ? fstat(it->fd, file) : lstat(stored(path), file)) < 0) return -errno;
  file->st_mode = (file->st_mode & S_IFMT) | (S_ISREG(file->st_mode) ? 0644 : 0755);
  file->st_nlink = 1, file->st_mtim.tv_nsec = 0;
  file->st_atim = file->st_ctim = file->st_mtim;
  return 0;
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *info);

static int on_open(const char *path, struct fuse_file_info *info) {
  int writes = (info->flags & O_ACCMODE) != O_RDONLY;
  if (has_no_rename && writes && !(info->flags & O_TRUNC)) return -EPERM;
  struct object *it = opened(path, 1);
  if (!it) {
    int fd = open(stored(path), O_RDONLY);
    if (fd < 0) return -errno;
    it = malloc(sizeof *it);
    *it = (struct object){.path = strdup(path), .fd = fd, .next = objects};
    objects = it;
  }
  it->users++, info->fh = (uintptr_t)it;
  return info->flags & O_TRUNC ? on_truncate(path, 0, info) : 0;
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *info) {
  int fd = open(stored(path), O_WRONLY | O_CREAT, 0644);
  if (fd < 0) return -errno;
  close(fd);
  info->flags |= O_TRUNC;
  return on_open(path, info);
}

static int on_flush(const char *path, struct fuse_file_info *info) { return publish(OBJECT(info)); }

static int on_fsync(const char *path, int is_data, struct fuse_file_info *info) { return publish(OBJECT(info)); }

static int on_release(const char *path, struct fuse_file_info *info) {
  struct object *it = OBJECT(info), **link = &objects;
  int result = publish(it);
  if (--it->users) return result;
  while (*link != it) link = &(*link)->next;
  *link = it->next;
  close(it->fd), free(it->path), free(it);
  return result;
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *info) {
  struct fuse_file_info own = {.flags = O_WRONLY};
  if (info) return stage(OBJECT(info)) ?: RESULT(ftruncate(OBJECT(info)->fd, size));
  return on_open(path, &own) ?: on_truncate(path, size, &own) ?: on_release(path, &own);
}

static int on_read(const char *path, char *bytes, size_t size, off_t offset, struct fuse_file_info *info) {
  ssize_t count = pread(OBJECT(info)->fd, bytes, size, offset);
  return count < 0 ? -errno : count;
}

static int on_write(const char *path, const char *bytes, size_t size, off_t offset, struct fuse_file_info *info) {
  if (has_no_rename && offset != lseek(OBJECT(info)->fd, 0, SEEK_END)) return -EINVAL;
  return stage(OBJECT(info)) ?: RESULT(pwrite(OBJECT(info)->fd, bytes, size, offset)) ?: (int)size;
}

static int on_readdir(const char *path, void *list, fuse_fill_dir_t add, off_t offset, struct fuse_file_info *info,
                      enum fuse_readdir_flags flags) {
  DIR *folder = path ? opendir(stored(path)) : NULL;
  if (!folder) return -ENOENT;
  for (struct dirent *it; (it = readdir(folder));)
    add(list, it->d_name, &(struct stat){.st_mode = DTTOIF(it->d_type)}, 0, 0);
  return RESULT(closedir(folder));
}

static int on_rename(const char *from, const char *to, unsigned flags) {
  struct stat file;
  if (has_no_rename) return -ENOSYS;
  if (flags) return -EINVAL;
  if (lstat(stored(from), &file) < 0) return -errno;
  if (S_ISDIR(file.st_mode)) return -EMFILE;
  if (link(stored(from), upload) < 0) return -errno;
  /* Time for another machine to rename it too. */
  usleep(1000);
  int result = RESULT(rename(upload, stored(to)));
  unlink(upload);
  if (!result) unlink(stored(from)), repath(to, NULL), repath(from, to);
  return result;
}

static int on_unlink(const char *path) { return repath(path, NULL), RESULT(unlink(stored(path))); }

static int on_mkdir(const char *path, mode_t mode) { return RESULT(mkdir(stored(path), 0755)); }

static int on_rmdir(const char *path) { return RESULT(rmdir(stored(path))); }

static int on_link(const char *from, const char *to) { return -ENOTSUP; }

static int on_symlink(const char *target, const char *path) {
  return has_no_rename ? -EPERM : RESULT(symlink(target, stored(path)));
}

static int on_readlink(const char *path, char *target, size_t size) {
  ssize_t count = readlink(stored(path), target, size - 1);
  return count < 0 ? -errno : (target[count] = 0);
}

static int on_chmod(const char *path, mode_t mode, struct fuse_file_info *info) { return has_no_rename ? -EPERM : 0; }

static int on_chown(const char *path, uid_t user, gid_t group, struct fuse_file_info *info) {
  return has_no_rename ? -EPERM : 0;
}

static int on_utimens(const char *path, const struct timespec dates[2], struct fuse_file_info *info) {
  struct object *it = info ? OBJECT(info) : opened(path, 1);
  if (has_no_rename) return -EPERM;
  if (it) futimens(it->fd, dates);
  return path ? RESULT(utimensat(AT_FDCWD, stored(path), dates, AT_SYMLINK_NOFOLLOW)) : 0;
}

static int on_statfs(const char *path, struct statvfs *disk) { return RESULT(statvfs(".", disk)); }

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
  config->entry_timeout = config->attr_timeout = config->negative_timeout = 0;
  config->hard_remove = 1;
  return NULL;
}

int main(int count, char **words) {
  static const struct fuse_operations operations = {
      .init = on_init,       .getattr = on_getattr, .open = on_open,         .create = on_create,
      .flush = on_flush,     .fsync = on_fsync,     .release = on_release,   .truncate = on_truncate,
      .read = on_read,       .write = on_write,     .readdir = on_readdir,   .rename = on_rename,
      .unlink = on_unlink,   .mkdir = on_mkdir,     .rmdir = on_rmdir,       .link = on_link,
      .symlink = on_symlink, .chmod = on_chmod,     .readlink = on_readlink, .chown = on_chown,
      .utimens = on_utimens, .statfs = on_statfs,
  };
  if (count < 3 || chdir(words[1]) < 0 || (mkdir("files", 0755), chdir("files")) < 0) return 2;
  has_no_rename = count > 3;
  snprintf(upload, sizeof upload, "../upload-%d", getpid());
  struct fuse *fuse = fuse_new(&(struct fuse_args)FUSE_ARGS_INIT(1, words), &operations, sizeof operations, NULL);
  return !fuse || fuse_mount(fuse, words[2]) || fuse_loop(fuse);
}
