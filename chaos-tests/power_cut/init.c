// The first process of the guest in `long_power_cut.py`: it mounts the disk and runs a control node.

#include <arpa/inet.h>
#include <fcntl.h>
#include <glob.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

static long must(long result, const char *what) {
    if (result < 0) {
        perror(what);
        exit(1);
    }
    return result;
}

static void bring_up(const char *name, const char *address) {
    int control = must(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "socket");
    struct ifreq request = {0};
    snprintf(request.ifr_name, IFNAMSIZ, "%s", name);
    *(struct sockaddr_in *)&request.ifr_addr =
        (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(address)};
    must(ioctl(control, SIOCSIFADDR, &request), name);
    request.ifr_flags = IFF_UP;
    must(ioctl(control, SIOCSIFFLAGS, &request), name);
}

int main(void) {
    must(mount("dev", "/dev", "devtmpfs", 0, NULL), "/dev");
    must(dup2(must(open("/dev/console", O_RDWR), "the console"), 1), "stdout");
    must(dup2(1, 2), "stderr");
    must(mount("proc", "/proc", "proc", 0, NULL), "/proc");
    glob_t modules = {0};
    glob("/modules/*.ko", 0, NULL, &modules);
    for (size_t i = 0; i < modules.gl_pathc; i++) {
        const char *path = modules.gl_pathv[i];
        must(syscall(SYS_finit_module, must(open(path, O_RDONLY), path), "", 0), path);
    }
    bring_up("lo", "127.0.0.1");
    bring_up("eth0", "10.0.2.15");
    dprintf(1, "mounting the disk\n");
    must(mount("/dev/vda", "/disk", "ext4", 0, NULL), "/disk");
    must(execl("/forkyard", "forkyard", "control", "--config", "/control.toml", NULL), "/forkyard");
}
