// Does what `ethtool -L eth0 combined COUNT` does.

#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

int main(int argc, char **argv) {
    struct ethtool_channels channels = {.cmd = ETHTOOL_SCHANNELS, .combined_count = atoi(argv[1])};
    struct ifreq request = {.ifr_name = "eth0", .ifr_data = (void *)&channels};
    if (ioctl(socket(AF_INET, SOCK_DGRAM, 0), SIOCETHTOOL, &request) < 0) {
        perror("CHANNELS-FAILED");
        return 1;
    }
    return 0;
}
