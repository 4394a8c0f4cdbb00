// Attaches a native XDP program that passes everything to eth0, and holds it until killed.

#include <linux/bpf.h>
#include <linux/if_link.h>
#include <net/if.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void) {
    static struct bpf_insn pass[] = {
        {.code = BPF_ALU64 | BPF_MOV | BPF_K, .imm = XDP_PASS},
        {.code = BPF_JMP | BPF_EXIT},
    };
    static union bpf_attr load, link;
    load.prog_type = BPF_PROG_TYPE_XDP;
    load.insns = (unsigned long)pass;
    load.insn_cnt = 2;
    load.license = (unsigned long)"MIT";
    link.link_create.prog_fd = syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof load);
    link.link_create.target_ifindex = if_nametoindex("eth0");
    link.link_create.attach_type = BPF_XDP;
    link.link_create.flags = XDP_FLAGS_DRV_MODE;
    if (syscall(SYS_bpf, BPF_LINK_CREATE, &link, sizeof link) < 0) {
        perror("XDP-FAILED");
        return 1;
    }
    puts("XDP-ATTACHED");
    fclose(stdout);
    return pause();
}
