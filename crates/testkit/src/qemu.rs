//! A small Linux VM in QEMU, under software emulation.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::{Link, Process, cache, eventually, pace, scratch, shell};

const CONSOLE_TIMEOUT: Duration = Duration::from_secs(100);
const PROMPT: &[u8] = b"(qemu) ";

/// A VM that takes a DHCP lease, runs a script and powers off.
///
/// It has busybox, iperf3 and socat, and `/tmp/lease` describes the lease.
#[derive(Debug)]
pub struct Qemu {
    /// QEMU itself.
    pub process: Process,
    console: String,
    monitor: String,
}

impl Qemu {
    /// Starts passt with `options`, boots a VM on it and returns what `script` printed.
    #[track_caller]
    pub fn run(link: Link, options: &str, script: &str) -> String {
        let (_, socket) = link.passt(options);
        Self::start(&Self::network(link, &socket), script).finish()
    }

    /// QEMU's arguments for a network card that is connected to `socket`.
    pub fn network(link: Link, socket: &str) -> String {
        let netdev = match link {
            Link::Tap => panic!("a VM needs passt"),
            Link::Stream => {
                format!("-netdev stream,id=n,server=off,addr.type=unix,addr.path={socket}")
            }
            _ => format!("-chardev socket,id=c,path={socket} -netdev vhost-user,id=n,chardev=c"),
        };
        let features = match link {
            Link::PlainVhostUser => {
                ",csum=off,guest_csum=off,host_tso4=off,host_tso6=off,host_ecn=off,host_ufo=off,\
                host_uso=off,guest_tso4=off,guest_tso6=off,guest_ecn=off,guest_ufo=off,guest_uso4=off,guest_uso6=off,\
                mrg_rxbuf=off,indirect_desc=off,event_idx=off"
            }
            _ => "",
        };
        // Without KVM, some versions crash on vhost-user if the card has MSI-X vectors.
        format!("{netdev} -device virtio-net-pci,netdev=n,romfile=,vectors=0{features}")
    }

    /// Boots a VM with `arguments`, such as those of [`Qemu::network`], to run `script`.
    pub fn start(arguments: &str, script: &str) -> Self {
        let [console, monitor] = ["console", "monitor"].map(scratch);
        let command = format!(
            "exec qemu-system-x86_64 -accel tcg -cpu max -m 256 -nodefaults -display none -no-reboot \
             -object memory-backend-memfd,id=m,share=on,size=256M -numa node,memdev=m \
             -serial stdio -monitor unix:{monitor},server=on,wait=off -kernel '{}' -initrd '{}' \
             -append \"console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check \
             job=$(printf %s \"$JOB\" | base64 -w0)\" {arguments}",
            cache::kernel().display(),
            cache::initrd().display(),
        );
        let output = File::create(&console).expect("the scratch folder is writable");
        let process = Process::spawn(shell(&command).env("JOB", script).stdout(output));
        Self {
            process,
            console,
            monitor,
        }
    }

    /// Everything on the serial console so far.
    pub fn console(&self) -> String {
        let bytes = fs::read(&self.console).expect("we created it");
        String::from_utf8_lossy(&bytes).replace('\r', "")
    }

    /// Waits until the console shows `text`. The script starts after `JOB-START`.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        let start = Instant::now();
        while self.process.is_alive()
            && !self.console().contains(text)
            && start.elapsed() < CONSOLE_TIMEOUT
        {
            pace(20);
        }
        crate::assert_contains(&self.console(), &[text]);
    }

    /// Runs a command, such as `info migrate`, in QEMU's monitor and returns what that prints.
    #[track_caller]
    pub fn monitor(&self, command: &str) -> String {
        let socket = eventually("the monitor listens", || UnixStream::connect(&self.monitor));
        let mut reader = BufReader::new(&socket);
        read_to_prompt(&mut reader);
        writeln!(&socket, "{command}").expect("QEMU is gone");
        let echo_and_answer = read_to_prompt(&mut reader);
        echo_and_answer
            .split_once('\n')
            .unwrap_or_default()
            .1
            .into()
    }

    /// Waits for the script to end, and returns what it printed.
    #[track_caller]
    pub fn finish(mut self) -> String {
        self.wait_for("JOB-END");
        self.process.wait();
        let console = self.console();
        let printed = console
            .rsplit("JOB-START\n")
            .next()
            .and_then(|job| job.split("JOB-END").next());
        printed.unwrap_or_default().into()
    }
}

fn read_to_prompt(reader: &mut impl BufRead) -> String {
    let mut text = Vec::new();
    while !text.ends_with(PROMPT) && reader.read_until(b' ', &mut text).is_ok_and(|len| len > 0) {}
    String::from_utf8_lossy(text.strip_suffix(PROMPT).unwrap_or(&text)).replace('\r', "")
}
