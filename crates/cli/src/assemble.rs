//! Joining the link, the engine and what is served around it, while there still is a file system.

use std::fs::File;
use std::time::Instant;

use passt_engine::{Engine, GuestSockets};
use passt_host::{Follower, Updates};
use passt_sandbox::{self as sandbox, Keep, Profile, Resident};
use passt_tap::{Captured, Link, StreamLink, Vmm};
use passt_vhost_user::VhostUserLink;
use tracing::subscriber::{NoSubscriber, with_default};
use tracing::warn;

use crate::config::Settings;
use crate::container::{self, Container};
use crate::error::{Context, Result};
use crate::files::{self, Files};
use crate::options::Options;
use crate::service::{
    Control, Description, Migration, NamespaceWatch, Resolvers, Scans, Service, Signals, Stats,
    Trimmer,
};
use crate::sockets::Stock;
use crate::summary;

/// Enough for most guests, at 8 bytes of kernel memory each.
const RESERVED_DESCRIPTORS: u16 = 16384;

pub(crate) fn assemble(
    options: &Options,
    mut settings: Settings,
    files: Files,
    container: Option<Container>,
    signals: Signals,
) -> Result<Service<'_>> {
    let updates = settings.follower.take().map(start_follower).transpose()?;
    sandbox::raise_descriptor_limit()?;
    sandbox::detach()?;
    let inside = container.map(|container| Inside::enter(options, &mut settings, container));
    let inside = inside.transpose()?.unwrap_or_default();
    let link = inside.tap.or(files.vmm.map(|vmm| vm_link(options, vmm)));
    if link.is_none() && files.capture.is_some() {
        warn!("--pcap stays empty: with --splice-only there is no link to capture");
    }
    let link = link.map(|link| captured(link, files.capture));

    let Settings {
        monitor,
        plan,
        config,
        forwards,
        memory_limit,
        ..
    } = settings;
    let mut engine =
        Engine::new(config.clone(), link, inside.sockets).context("cannot start the engine")?;
    engine.set_host(monitor.view().clone());
    forwards.bind(&mut engine)?;
    let control = files.control.map(|listener| {
        let description = Description {
            mode: options.mode,
            capabilities: forwards.inbound.capabilities(),
            templates: plan.templates.clone(),
        };
        Control::new(listener, &engine, description)
    });
    let mut service = Service {
        options,
        engine,
        signals,
        watch: inside.watch,
        scans: inside.scans,
        monitor,
        resolvers: updates.map(|updates| Resolvers::new(updates, config.translation)),
        control: control
            .transpose()
            .context("cannot serve the control socket")?,
        migration: Migration::new(options, files.repair, memory_limit),
        trimmer: Trimmer::default(),
        stats: Stats::every(options.log.stats_seconds, Instant::now()),
    };
    service.prepare()?;
    summary::log(options, &plan, &config, &forwards);
    Ok(service)
}

fn start_follower((follower, updates): (Follower, Updates)) -> Result<Updates> {
    // The helper has closed the log's descriptors.
    let follow = |follower: Follower| _ = with_default(NoSubscriber::new(), || follower.run());
    sandbox::start_helper(c"resolv-follower", Profile::Follower, follower, follow)?;
    Ok(updates)
}

fn vm_link(options: &Options, vmm: Vmm) -> Box<dyn Link> {
    match options.vm.vhost_user {
        true => Box::new(VhostUserLink::new(vmm)),
        false => Box::new(StreamLink::new(vmm)),
    }
}

fn captured(link: Box<dyn Link>, capture: Option<File>) -> Box<dyn Link> {
    let Some(file) = capture else { return link };
    files::clear(&file);
    Box::new(Captured::new(link, file))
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
    fn enter(options: &Options, settings: &mut Settings, container: Container) -> Result<Self> {
        // pesto can add any rule later.
        let may_change = options.process.control_socket.is_some();
        let may_splice = may_change || settings.forwards.rules().next().is_some();
        let may_scan = may_change || settings.forwards.rules().any(|rule| rule.auto);
        if may_splice {
            sandbox::reserve_descriptors(RESERVED_DESCRIPTORS);
        }
        let resident = Resident::start(container.namespaces)?;
        let (tap, guests_end) = container::furnish(options, &settings.plan, &resident)?.unzip();
        settings.config.guest_mac = guests_end.map(|end| end.mac);
        settings.config.guest_interface_index = guests_end.map_or(0, |end| end.index);
        let scans = may_scan.then(|| Scans::open(&resident)).transpose();
        let scans = scans.context("cannot look for listening ports")?;
        resident.run(|| sandbox::drop_capabilities(Keep::Nothing))??;
        Ok(Self {
            tap: tap.map(|tap| Box::new(tap) as _),
            // Otherwise the thread ends here.
            sockets: may_splice.then(|| Box::new(Stock::new(resident)) as _),
            scans,
            watch: container.watch,
        })
    }
}
