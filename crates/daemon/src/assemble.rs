//! Joining the link, the engine and what is served around it, while there still is a file system.

use std::time::Instant;

use passt_engine::{Engine, GuestSockets};
use passt_host::Follower;
use passt_sandbox::{self as sandbox, Keep, NamespaceThread};
use passt_tap::{Capture, Link, StreamLink, Vmm};
use passt_vhost_user::VhostUserLink;
use tracing::warn;

use crate::Description;
use crate::container::{self, Container};
use crate::error::{Context, Result};
use crate::files::Files;
use crate::helpers::{Binder, FollowerProcess};
use crate::service::{
    Control, Facts, Migration, NamespaceWatch, Scans, Service, Signals, Stats, Trimmer,
};
use crate::settings::Settings;
use crate::sockets::SpareSockets;
use crate::summary;

/// Enough for most guests, at 8 bytes of kernel memory each.
const RESERVED_DESCRIPTORS: u16 = 16384;

pub(crate) fn assemble(
    description: &Description,
    mut settings: Settings,
    files: Files,
    mut container: Option<Container>,
    binder: Option<Binder>,
    signals: Signals,
) -> Result<Service<'_>> {
    let follower = (settings.follower.take())
        .map(|follower| start_follower(description, follower, container.as_mut()))
        .transpose()?;
    let mut command = container
        .as_mut()
        .and_then(|container| container.command.take());
    sandbox::raise_descriptor_limit()?;
    sandbox::detach()?;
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

    let facts = Facts::new(description, &settings);
    let Settings {
        host,
        plan,
        mut config,
        forwards,
        memory_limit,
        ..
    } = settings;
    let view = host.view().clone();
    let has_flow_log = description.log.flows.is_some();
    config.follow_lookups |= has_flow_log;
    let mut builder = Engine::builder(config.clone()).host(host);
    if has_flow_log {
        builder = builder.flow_events();
    }
    builder = match link {
        Some(link) => builder.link(link),
        None => builder.without_link(),
    };
    if let Some(sockets) = inside.sockets {
        builder = builder.guest_sockets(sockets);
    }
    if let Some(mut binder) = binder {
        builder =
            builder.privileged_bind(move |socket, local, scope| binder.bind(socket, local, scope));
    }
    let mut engine = builder.build().context("cannot start the engine")?;
    forwards.bind(&mut engine)?;
    let control = (files.control).map(|listener| Control::new(listener, &engine, facts));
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
        flow_log: None,
        trimmer: Trimmer::default(),
        stats: Stats::every(description.log.stats_seconds, Instant::now()),
    };
    service.prepare()?;
    summary::log(&plan, &config, &view, &forwards);
    Ok(service)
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
        // pesto can add any rule later.
        let may_change = description.process.control_socket.is_some();
        let may_splice = may_change || settings.forwards.rules().next().is_some();
        let may_scan = may_change || settings.forwards.rules().any(|rule| rule.auto);
        if may_splice {
            sandbox::reserve_descriptors(RESERVED_DESCRIPTORS);
        }
        let thread = NamespaceThread::start(container.namespaces)?;
        let (tap, guests_end) =
            container::set_up_network(description, &settings.plan, &thread)?.unzip();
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
