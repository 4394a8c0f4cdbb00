//! Joining the link, the engine and what is served around it, while there still is a file system.

use std::time::Instant;

use passt_engine::{Engine, GuestSockets};
use passt_host::Follower;
use passt_sandbox::{self as sandbox, Keep, NamespaceThread, Sandbox};
use passt_tap::{Capture, Link, StreamLink, Vmm};
use passt_vhost_user::VhostUserLink;
use tracing::warn;

use crate::Description;
use crate::container::{self, Container};
use crate::error::{Context, Result};
use crate::files::Files;
use crate::helpers::{Binder, FollowerProcess, RuleWriter, SocketBroker};
use crate::learn::Learner;
use crate::search::SearchList;
use crate::service::{
    Control, Denials, Facts, Migration, NamespaceWatch, Observers, Scans, Service, Signals, Stats,
    Trimmer, UnixPorts,
};
use crate::settings::Settings;
use crate::sockets::SpareSockets;
use crate::summary;

/// Enough for most guests, at 8 bytes of kernel memory each.
const RESERVED_DESCRIPTORS: u16 = 16384;

/// The helper processes that start before the namespaces are entered.
pub(crate) struct Helpers {
    pub(crate) binder: Option<Binder>,
    pub(crate) socket_broker: Option<SocketBroker>,
    pub(crate) rule_writer: Option<RuleWriter>,
}

pub(crate) fn assemble<'a>(
    description: &'a Description,
    mut settings: Settings,
    files: Files,
    mut container: Option<Container>,
    helpers: Helpers,
    signals: Signals,
    sandbox: &mut Sandbox,
) -> Result<Service<'a>> {
    let follower = (settings.follower.take())
        .map(|follower| start_follower(description, follower, container.as_mut()))
        .transpose()?;
    let mut command = container
        .as_mut()
        .and_then(|container| container.command.take());
    sandbox::raise_descriptor_limit()?;
    sandbox.detach()?;
    let inside = container.map(|container| Inside::enter(description, &mut settings, container));
    let inside = inside.transpose()?.unwrap_or_default();
    if let Some(command) = &mut command {
        command.set_up_dns(description, &settings.config, settings.host.resolv_conf())?;
    }
    let vm_link = files.vmm.map(|vmm| vm_link(description, vmm)).transpose()?;
    let link = inside.tap.or(vm_link);
    if link.is_none() && files.capture.is_some() {
        warn!("--pcap stays empty: with --splice-only there is no link to capture");
    }
    let link = link.map(|link| captured(link, files.capture));

    let facts = Facts::new(description, &settings, sandbox.level());
    let observers = observers(description, &settings, helpers.rule_writer);
    let Settings {
        host,
        plan,
        mut config,
        forwards,
        memory_limit,
        ..
    } = settings;
    let has_flow_log = description.log.flows.is_some();
    config.follow_lookups |= has_flow_log;
    let mut builder = Engine::builder(config).host(host);
    if has_flow_log {
        builder = builder.flow_events();
    } else if observers.denials.is_some() || observers.learner.is_some() {
        builder = builder.denial_events();
    }
    builder = match link {
        Some(link) => builder.link(link),
        None => builder.without_link(),
    };
    if let Some(sockets) = inside.sockets {
        builder = builder.guest_sockets(sockets);
    }
    if let Some(mut binder) = helpers.binder {
        builder =
            builder.privileged_bind(move |socket, local, scope| binder.bind(socket, local, scope));
    }
    if let Some(mut broker) = helpers.socket_broker {
        builder = builder.unix_connector(move |path| broker.connect(path));
    }
    let mut engine = builder.build().context("cannot start the engine")?;
    forwards.bind(&mut engine)?;
    let control = (files.control).map(|listener| Control::new(listener, &engine, facts));
    let unix_ports =
        UnixPorts::new(files.unix_ports, &engine).context("cannot serve --unix-port")?;
    let mut service = Service {
        description,
        engine,
        signals,
        command,
        follower,
        watch: inside.watch,
        scans: inside.scans,
        control: control
            .transpose()
            .context("cannot serve the control socket")?,
        migration: Migration::new(description, files.repair, memory_limit),
        unix_ports,
        observers,
        exit_at: None,
        trimmer: Trimmer::default(),
        stats: Stats::every(description.log.stats_seconds, Instant::now()),
    };
    service.prepare()?;
    summary::log(description, &plan, &service.engine, sandbox);
    Ok(service)
}

/// All but the flow log, whose thread starts later.
fn observers(
    description: &Description,
    settings: &Settings,
    writer: Option<RuleWriter>,
) -> Observers {
    let (config, hosts) = (&settings.config, settings.host.resolv_conf());
    let search = SearchList::new(&[&hosts.search[..], &config.guest.search].concat());
    Observers {
        flow_log: None,
        denials: (description.reports_denials())
            .then(|| Denials::new(config.audit, search.clone())),
        learner: (description.learn.as_deref().zip(writer))
            .map(|(path, writer)| Learner::new(path, writer, search, description.spawns())),
    }
}

fn start_follower(
    description: &Description,
    follower: Follower,
    container: Option<&mut Container>,
) -> Result<FollowerProcess> {
    let removal = container.and_then(|container| container.watch.as_mut()?.lend());
    let process = &description.process;
    FollowerProcess::start(
        follower,
        removal,
        process.pid_file.is_some() && !process.foreground,
    )
}

fn vm_link(description: &Description, vmm: Vmm) -> Result<Box<dyn Link>> {
    if !description.vm.vhost_user {
        return Ok(Box::new(StreamLink::new(vmm)));
    }
    let mut link = VhostUserLink::with_queue_pairs(vmm, description.threads.max(1))
        .context("cannot make the queues")?;
    if description.no_offloads {
        link = link.without_offloads();
    }
    Ok(Box::new(link))
}

fn captured(link: Box<dyn Link>, capture: Option<Capture>) -> Box<dyn Link> {
    match capture {
        Some(capture) => capture.wrap(link),
        None => link,
    }
}

/// What pasta holds of its guest's namespace.
#[derive(Default)]
struct Inside {
    tap: Option<Box<dyn Link>>,
    sockets: Option<Box<dyn GuestSockets>>,
    scans: Option<Scans>,
    watch: Option<NamespaceWatch>,
}

impl Inside {
    fn enter(
        description: &Description,
        settings: &mut Settings,
        container: Container,
    ) -> Result<Self> {
        // pesto can add any rule later. For a VMM, the bypass would be a way out.
        let may_change =
            description.process.control_socket.is_some() && description.serves_namespace();
        let has_ports =
            settings.forwards.rules().next().is_some() || !description.unix_ports.is_empty();
        let may_splice = may_change || (has_ports && description.serves_namespace());
        let may_scan = may_change || settings.forwards.rules().any(|rule| rule.auto);
        if may_splice {
            sandbox::reserve_descriptors(RESERVED_DESCRIPTORS);
        }
        let thread = NamespaceThread::start(container.namespaces)?;
        let (tap, guests_end) =
            container::set_up_network(description, &settings.plan, &thread)?.unzip();
        let guests_end = guests_end.flatten();
        if description.container.configure && !description.container.no_copy_addresses {
            settings.config.guest.other_addresses = settings.plan.copied_addresses();
        }
        settings.config.guest_mac = guests_end.map(|end| end.mac);
        settings.config.guest_interface_index = guests_end.map_or(0, |end| end.index);
        let scans = may_scan.then(|| Scans::open(&thread)).transpose();
        let scans = scans.context("cannot look for listening ports")?;
        thread.run(|| sandbox::drop_capabilities(Keep::Nothing))??;
        Ok(Self {
            tap: tap.map(|tap| Box::new(tap) as _),
            // Otherwise the thread ends here.
            sockets: may_splice.then(|| Box::new(SpareSockets::new(thread)) as _),
            scans,
            watch: container.watch,
        })
    }
}
