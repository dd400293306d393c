// With LD_PRELOAD, a V4L2 camera at /dev/video7 for one process. It shows red, and is gone while ./unplugged exists.
#define _GNU_SOURCE
#include <errno.h>
#include <linux/fcntl.h>
#include <linux/videodev2.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { WIDTH = 64, HEIGHT = 64, BYTES = 2 * WIDTH * HEIGHT, BUFFERS = 16, RATE = 50 };
static int camera = -1, queue[BUFFERS], queued, taken;

static int unplugged(void) { return access("unplugged", F_OK) == 0 && (errno = ENODEV); }

int open64(const char *path, int flags, int mode) {
    if (strcmp(path, "/dev/video7")) return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
    if (unplugged()) return -1;
    static const unsigned char red[] = {81, 90, 81, 240};  // two pixels of YUYV
    static unsigned char pixels[BUFFERS * BYTES];
    for (int at = 0; at < sizeof pixels; at++) pixels[at] = red[at % 4];
    camera = memfd_create("camera", 0), queued = taken = 0;
    return write(camera, pixels, sizeof pixels) < 0 ? -1 : camera;
}

int open(const char *path, int flags, int mode) { return open64(path, flags, mode); }

int ioctl(int file, unsigned long request, void *argument) {
    if (file != camera || _IOC_TYPE(request) != 'V') return syscall(SYS_ioctl, file, request, argument);
    if (unplugged()) return -1;
    struct v4l2_buffer *buffer = argument;
    struct timespec now;
    switch ((unsigned)request) {
    case VIDIOC_QUERYCAP:
        ((struct v4l2_capability *)argument)->capabilities = V4L2_CAP_VIDEO_CAPTURE | V4L2_CAP_STREAMING;
        return 0;
    case VIDIOC_G_INPUT: case VIDIOC_ENUMINPUT: case VIDIOC_S_INPUT: case VIDIOC_STREAMON: case VIDIOC_STREAMOFF:
        return 0;
    case VIDIOC_G_FMT: case VIDIOC_S_FMT:
        ((struct v4l2_format *)argument)->fmt.pix = (struct v4l2_pix_format){WIDTH, HEIGHT, V4L2_PIX_FMT_YUYV};
        return 0;
    case VIDIOC_G_PARM:
        ((struct v4l2_streamparm *)argument)->parm.capture.timeperframe = (struct v4l2_fract){1, RATE};
        return 0;
    case VIDIOC_REQBUFS:
        ((struct v4l2_requestbuffers *)argument)->count = BUFFERS;
        return 0;
    case VIDIOC_QUERYBUF:
        buffer->length = BYTES, buffer->m.offset = buffer->index * BYTES;
        return 0;
    case VIDIOC_QBUF:
        queue[queued++ % BUFFERS] = buffer->index;
        return 0;
    case VIDIOC_DQBUF:
        usleep(1000000 / RATE);
        clock_gettime(CLOCK_MONOTONIC, &now);
        buffer->index = queue[taken++ % BUFFERS], buffer->bytesused = BYTES;
        buffer->timestamp = (struct timeval){now.tv_sec, now.tv_nsec / 1000};
        return 0;
    }
    errno = ENOTTY;
    return -1;
}
