//! pasta's guest: finding or making its namespaces, and setting up their network.

use std::io;
use std::path::{Path, PathBuf};

use passt_host::{Namespace, Plan, Setup, Tap};
use passt_sandbox::{Keep, NamespaceThread, Namespaces};
use passt_tap::TapLink;

use crate::Description;
use crate::command::Command;
use crate::confinement::OwnFiles;
use crate::error::{Context, Result, ensure};
use crate::service::NamespaceWatch;

/// Namespaces that we have the right to enter.
pub(crate) struct Container {
    pub(crate) namespaces: Namespaces,
    /// The command that waits in them.
    pub(crate) command: Option<Command>,
    pub(crate) watch: Option<NamespaceWatch>,
    /// The capabilities that are safe to keep.
    pub(crate) keep: Keep,
}

impl Container {
    /// With `has_roots_rights` we stay in our own user namespace, where they hold:
    /// they reach into every other, and `/dev/net/tun` may need them.
    pub(crate) fn find(
        description: &Description,
        own_files: &OwnFiles,
        has_roots_rights: bool,
    ) -> Result<Self> {
        let chosen = &description.container;
        let command = (description
            .spawns()
            .then(|| Command::hold(description, own_files)))
        .transpose()?;
        let pid = chosen
            .pid
            .or(command.as_ref().map(|command| command.pid().0));
        let of_process = pid.map(|pid| PathBuf::from(format!("/proc/{pid}/ns/net")));
        let net = chosen.netns.clone().or(of_process).unwrap_or_default();

        let namespaces = open_namespaces(description, &net)?;
        let is_watched = command.is_none() && !chosen.no_netns_quit;
        let watch = is_watched.then(|| NamespaceWatch::new(&net)).transpose()?;
        if !has_roots_rights {
            namespaces.join_user()?;
        }
        ensure(
            passt_sandbox::is_namespace_admin(),
            format_args!(
                "cannot enter {net:?} without CAP_SYS_ADMIN: name its user namespace with --userns"
            ),
        )?;
        // Root's right to low ports is not for a guest that is a mere user's.
        let keep = match has_roots_rights && namespaces.has_other_user() {
            true => Keep::Nothing,
            false => Keep::LowPorts,
        };
        Ok(Self {
            namespaces,
            command,
            watch,
            keep,
        })
    }
}

fn open_namespaces(description: &Description, net: &Path) -> passt_sandbox::Result<Namespaces> {
    let chosen = &description.container;
    // Podman and `ip netns` name a file, and start us with the rights to enter it.
    let can_enter = chosen.netns.is_some() && passt_sandbox::is_namespace_admin();
    match chosen.userns.as_deref() {
        _ if chosen.netns_only => Namespaces::open(net, None),
        None if !can_enter => Namespaces::open_with_owner(net),
        user => Namespaces::open(net, user),
    }
}

/// Raises `lo`, and unless another link or none is wanted makes the tap. Returns that
/// with the guest's end of it, unless the guest is a VM.
pub(crate) fn set_up_network(
    description: &Description,
    plan: &Plan,
    thread: &NamespaceThread,
) -> Result<Option<(TapLink, Option<Tap>)>> {
    let chosen = &description.container;
    let mut namespace = thread.run(Namespace::open)??;
    namespace.raise_loopback()?;
    if !description.has_tap() {
        return Ok(None);
    }
    let name = match &chosen.vm_tap {
        Some(_) => passt_host::VM_UPLINK,
        None => chosen.tap_name.as_deref().unwrap_or(plan.interface_name()),
    };
    let (own_name, queues) = (name.to_owned(), description.threads);
    let link = thread.run(move || TapLink::open_queues(&own_name, queues))?;
    let mut link = link
        .map_err(advise)
        .context(format_args!("cannot create the tap {name:?}"))?;
    if description.no_offloads {
        link = link
            .without_offloads()
            .context("cannot switch the tap's offloads off")?;
    }
    if let Some(name) = chosen.vm_tap.clone() {
        thread.run(move || passt_host::create_vm_tap(&name))??;
        return Ok(Some((link, None)));
    }
    let tap = namespace.prepare_tap(name, chosen.tap_mac)?;
    if chosen.configure {
        let mut setup = Setup::default();
        setup.mtu = description.config.guest.mtu;
        setup.copy_addresses = !chosen.no_copy_addresses;
        setup.copy_routes = !chosen.no_copy_routes;

        namespace.configure(&tap, plan, setup)?;
        thread.run(stop_pacing)?;
    }
    Ok(Some((link, Some(tap))))
}

fn advise(error: io::Error) -> String {
    let advice = match error.kind() {
        io::ErrorKind::NotFound => "Load the tun module, or give the container /dev/net/tun",
        io::ErrorKind::PermissionDenied => {
            "This needs access to /dev/net/tun (usually mode 0666), and CAP_NET_ADMIN in the namespace"
        }
        io::ErrorKind::ResourceBusy | io::ErrorKind::InvalidInput => {
            "The namespace may have an interface of that name: choose another with --ns-ifname"
        }
        _ => return error.to_string(),
    };
    format!("{error}. {advice}")
}

/// Makes Reno the default of the calling thread's network namespace, if that is BBR.
///
/// The way to us has no bottleneck, so pacing on it only costs. The real path keeps the host's
/// choice, and a program keeps its own. A route's `congctl` would overrule the program.
fn stop_pacing() {
    const SETTING: &str = "/proc/sys/net/ipv4/tcp_congestion_control";
    if std::fs::read_to_string(SETTING).is_ok_and(|name| name.starts_with("bbr")) {
        // Where /proc/sys is read-only, that only costs speed.
        let _ = std::fs::write(SETTING, "reno");
    }
}
