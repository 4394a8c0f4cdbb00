//! The real kernel as the guest, behind any link.

use std::io::Read;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::process::Stdio;

use crate::vmm::{Driver, Vmm};
use crate::{Impairment, Net, Process, Wire, daemon, scratch, user_shell};

const DEFAULT_MTU: u16 = 65520;

/// How a guest's frames reach the translator.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// pasta's tap.
    Tap,
    /// passt's stream socket.
    Stream,
    /// passt over vhost-user, with a driver that takes what it would get through QEMU.
    VhostUser,
    /// passt over vhost-user, with a driver that takes none.
    PlainVhostUser,
}

impl Link {
    /// Starts passt for this link. Returns it and the path of its socket.
    #[track_caller]
    pub fn passt(self, options: &str) -> (Process, String) {
        let mode = match self.driver() {
            Driver::Stream => "",
            _ => "--vhost-user",
        };
        let socket = scratch("socket");
        (
            daemon("passt", &format!("{mode} --socket {socket} {options}")),
            socket,
        )
    }

    fn driver(self) -> Driver {
        match self {
            Self::Tap => panic!("a tap has no VMM"),
            Self::Stream => Driver::Stream,
            Self::VhostUser => Driver::VhostUser,
            Self::PlainVhostUser => Driver::PlainVhostUser,
        }
    }
}

/// An ordinary user's empty user and network namespace. It derefs to its [`Net`].
#[derive(Debug)]
pub struct Container {
    net: Net,
    /// The only process in it.
    pub holder: Process,
}

impl Container {
    /// Creates one.
    pub fn start() -> Self {
        let (mut ready, output) = std::io::pipe().expect("no pipe");
        let script = "exec unshare --map-root-user --net sh -c 'echo; exec sleep infinity'";
        let holder = Process::spawn(user_shell(script).stdout(output).stderr(Stdio::inherit()));
        ready
            .read_exact(&mut [0])
            .expect("an ordinary user cannot create namespaces here");
        Self {
            net: Net::at(holder.proc("ns/net")),
            holder,
        }
    }

    /// Starts pasta for it, forwarding only what `options` ask for.
    #[track_caller]
    pub fn pasta(&self, options: &str) -> Process {
        let mut options = options.to_owned();
        for names in [
            ["-t", "--tcp-ports"],
            ["-u", "--udp-ports"],
            ["-T", "--tcp-ns"],
            ["-U", "--udp-ns"],
        ] {
            if value_of(&options, names).is_none() {
                options += &format!(" {} none", names[0]);
            }
        }
        daemon("pasta", &format!("{options} {}", self.holder.pid))
    }
}

impl Deref for Container {
    type Target = Net;

    fn deref(&self) -> &Net {
        &self.net
    }
}

/// A namespace that passt or pasta connects. It derefs to its [`Net`], and stays when dropped.
///
/// With pasta it has what `--config-net` gave it. With passt, or behind a wire, its
/// `eth0` has the host's addresses and routes and the MTU of `--mtu`.
#[derive(Debug)]
pub struct Guest {
    net: Net,
    /// passt or pasta.
    pub daemon: Process,
    /// Where the link's tap is: the guest itself, unless a wire lies between.
    pub container: Container,
    link: Link,
    socket: String,
    vmm: ManuallyDrop<Option<Vmm>>,
}

impl Guest {
    /// A guest behind `link`, with these options for passt or pasta.
    #[track_caller]
    pub fn start(link: Link, options: &str) -> Self {
        if link == Link::Tap {
            return Self::attach(link, &format!("--config-net {options}"));
        }
        let guest = Self::attach(link, options);
        guest.configure_as_host(mtu_of(options));
        guest
    }

    /// A guest behind pasta.
    #[track_caller]
    pub fn pasta(options: &str) -> Self {
        Self::start(Link::Tap, options)
    }

    /// A guest whose interface is down and has no addresses.
    #[track_caller]
    pub fn attach(link: Link, options: &str) -> Self {
        let container = Container::start();
        let (daemon, socket) = match link {
            Link::Tap => (container.pasta(options), String::new()),
            _ => link.passt(options),
        };
        let net = container.clone();
        let mut guest = Self {
            net,
            daemon,
            container,
            link,
            socket,
            vmm: ManuallyDrop::default(),
        };
        if link != Link::Tap {
            guest.bring_up();
            let command = std::fs::read(guest.daemon.proc("cmdline")).unwrap_or_default();
            let has_threads = String::from_utf8_lossy(&command).contains("--threads");
            let queues = if has_threads { "multi_queue" } else { "" };
            // A real card holds its guest back when full. A tap drops, so it gets a long queue.
            guest.ip(&format!(
                "tuntap add eth0 mode tap {queues}; link set eth0 txqueuelen 8192"
            ));
            guest.connect_vmm();
        }
        guest
    }

    /// A guest with a wire between itself and the link. It starts out losing nothing.
    #[track_caller]
    pub fn behind_wire(link: Link, options: &str) -> (Self, Wire) {
        let mtu = mtu_of(options);
        let (mut guest, far) = (Self::attach(link, options), Container::start());
        far.bring_up();
        let wire = Wire::lay((&guest, "wire"), (&far, "eth0"), Impairment::default());
        guest.sysctl("net.ipv6.conf.all.disable_ipv6", "1");
        guest.ip(&format!(
            "link add switch up type bridge mcast_snooping 0
             link set eth0 mtu {mtu} master switch up; link set wire mtu {mtu} master switch up"
        ));
        far.configure_as_host(mtu);
        guest.net = far.net;
        (guest, wire)
    }

    /// The path of passt's socket.
    pub fn socket_path(&self) -> &str {
        &self.socket
    }

    /// The mock VMM, while it is connected.
    pub fn vmm(&mut self) -> &mut Vmm {
        self.vmm.as_mut().expect("no VMM is connected")
    }

    /// Ends the mock VMM. The guest keeps its interface and its connections.
    pub fn disconnect_vmm(&mut self) {
        *self.vmm = None;
    }

    /// Kills passt and connects to a new one, without a word to the guest.
    #[track_caller]
    pub fn restart_passt(&mut self, options: &str) {
        self.disconnect_vmm();
        self.daemon.kill();
        (self.daemon, self.socket) = self.link.passt(options);
        self.connect_vmm();
    }

    /// Connects a new mock VMM to passt's socket.
    #[track_caller]
    pub fn connect_vmm(&mut self) {
        let start = || Vmm::start(self.link.driver(), self.socket.as_ref(), "eth0");
        *self.vmm = Some(self.container.enter(start).expect("the VMM cannot connect"));
    }
}

impl Deref for Guest {
    type Target = Net;

    fn deref(&self) -> &Net {
        &self.net
    }
}

fn mtu_of(options: &str) -> u16 {
    let mtu = value_of(options, ["-m", "--mtu"]);
    mtu.map_or(DEFAULT_MTU, |mtu| mtu.parse().expect("not an MTU"))
}

fn value_of<'a>(options: &'a str, names: [&str; 2]) -> Option<&'a str> {
    options
        .split([' ', '='])
        .skip_while(|word| !names.contains(word))
        .nth(1)
}
