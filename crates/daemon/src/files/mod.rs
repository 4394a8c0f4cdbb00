//! The files and Unix sockets that options name, opened while the caller's rights still hold.

mod inherited;
mod made;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use nix::sys::socket::{SockType, getsockopt, sockopt};
use passt_control::{FlowLog, LogFile};
use passt_inany::Port;
use passt_sandbox::Pid;
use passt_tap::{Capture, Vmm};
use tracing::{info, warn};

pub(crate) use self::inherited::{Inherited, descriptor_named};
pub(crate) use self::made::Made;
use crate::error::{Context, Result, ensure};
use crate::{Description, Logging, Mode};

const DEFAULT_SOCKETS: u32 = 99;

/// What the service works with.
pub(crate) struct Files {
    pub(crate) vmm: Option<Vmm>,
    pub(crate) repair: Option<UnixListener>,
    pub(crate) control: Option<UnixListener>,
    pub(crate) unix_ports: Vec<(UnixListener, Port)>,
    pub(crate) capture: Option<Capture>,
    pub(crate) flow_log: Option<LogFile>,
}

impl Files {
    pub(crate) fn open(
        description: &Description,
        inherited: &mut Inherited,
        made: &mut Made,
    ) -> Result<Self> {
        let (vmm, repair) = match (inherited.take_vmm(), description.mode) {
            (Some(fd), _) => {
                let (vmm, path) = inherited_vmm(fd)?;
                (Some(vmm), repair(description, path.as_deref(), made)?)
            }
            (None, Mode::Passt) => {
                let (listener, path) = listen_for_vmm(description, made)?;
                (
                    Some(Vmm::listening(listener)),
                    repair(description, Some(&path), made)?,
                )
            }
            (None, Mode::Pasta) => (None, None),
        };
        let control = description.process.control_socket.as_deref();
        let unix_ports = (description.unix_ports.iter())
            .map(|unix| Ok((made.listen(&unix.path)?, unix.port)))
            .collect::<Result<_>>()?;
        // Only a file that exists can be kept from a command.
        if let Some(path) = &description.learn {
            made.create(path)
                .context(format_args!("cannot open {path:?} for --learn"))?;
        }
        Ok(Self {
            unix_ports,
            vmm,
            repair,
            control: control.map(|path| made.listen(path)).transpose()?,
            capture: capture(&description.log, inherited, made)?,
            flow_log: flow_log(&description.log, inherited, made)?,
        })
    }
}

/// Opens a log to append to. Only a regular file that is named by its own path has a `limit`.
pub(crate) fn open_log(
    path: &Path,
    limit: u64,
    inherited: &Inherited,
    made: &mut Made,
) -> io::Result<LogFile> {
    match inherited.output(path)? {
        Some(fd) => Ok(LogFile::stream(fd)),
        None => made.open_log(path, limit),
    }
}

fn flow_log(logging: &Logging, inherited: &Inherited, made: &mut Made) -> Result<Option<LogFile>> {
    let Some(path) = &logging.flows else {
        return Ok(None);
    };
    let limit = logging.flows_limit.unwrap_or(FlowLog::DEFAULT_FILE_LIMIT);
    let log = open_log(path, limit, inherited, made)
        .context(format_args!("cannot open the flow log {path:?}"))?;
    if logging.flows_limit.is_some() && !log.is_limited() {
        warn!("--flow-log-size has no effect on a pipe or an inherited descriptor");
    }
    Ok(Some(log))
}

fn capture(logging: &Logging, inherited: &Inherited, made: &mut Made) -> Result<Option<Capture>> {
    let Some(path) = &logging.capture else {
        return Ok(None);
    };
    let output = Output::open(path, inherited, made)
        .context(format_args!("cannot open the capture file {path:?}"))?;
    Ok(Some(match output {
        Output::Named(file) => Capture::replacing(file),
        Output::Inherited(file) => Capture::new(file),
    }))
}

/// A file that is written from its start.
enum Output {
    /// It is emptied once start-up has succeeded.
    Named(File),
    /// What it holds is the caller's.
    Inherited(File),
}

impl Output {
    fn open(path: &Path, inherited: &Inherited, made: &mut Made) -> io::Result<Self> {
        match inherited.output(path)? {
            Some(fd) => Ok(Self::Inherited(fd.into())),
            None => made.create(path).map(Self::Named),
        }
    }
}

/// With the path that it listens at, if any.
fn inherited_vmm(fd: OwnedFd) -> Result<(Vmm, Option<PathBuf>)> {
    ensure(
        getsockopt(&fd, sockopt::SockType) == Ok(SockType::Stream),
        "the descriptor that --fd names is not a connected stream socket, nor a listening one",
    )?;
    if !getsockopt(&fd, sockopt::AcceptConn)? {
        return Ok((Vmm::connected(fd.into()), None));
    }
    let listener = UnixListener::from(fd);
    let address = (listener.local_addr()).map_err(
        |_| "the listening socket that we were given is not a Unix socket: give it a path",
    )?;
    Ok((
        Vmm::listening(listener),
        address.as_pathname().map(Into::into),
    ))
}

fn listen_for_vmm(description: &Description, made: &mut Made) -> Result<(UnixListener, PathBuf)> {
    let (listener, path) = match &description.vm.socket {
        Some(path) => (made.listen(path)?, path.clone()),
        None => (1..=DEFAULT_SOCKETS)
            .map(|number| PathBuf::from(format!("/tmp/passt_{number}.socket")))
            .find_map(|path| Some((made.listen_if_free(&path).ok()?, path)))
            .ok_or("cannot listen on any /tmp/passt_N.socket: name a socket with --socket")?,
    };
    let socket = path.display();
    match description.vm.vhost_user {
        true => info!(
            "Socket: {socket}, for QEMU's -chardev socket,id=c,path={socket} -netdev vhost-user,id=n,chardev=c"
        ),
        false => info!(
            "Socket: {socket}, for QEMU's -netdev stream,id=n,server=off,addr.type=unix,addr.path={socket}"
        ),
    }
    Ok((listener, path))
}

fn repair(
    description: &Description,
    socket: Option<&Path>,
    made: &mut Made,
) -> Result<Option<UnixListener>> {
    if let Some(path) = &description.vm.repair_socket {
        return Ok(Some(made.listen(path)?));
    }
    let Some(socket) = socket.filter(|_| description.vm.vhost_user && !description.vm.no_repair)
    else {
        return Ok(None);
    };
    let path = socket.with_added_extension("repair");
    let listener = made.listen(&path);
    Ok(listener
        .inspect_err(|error| warn!("{error}; TCP connections will not migrate"))
        .ok())
}

/// The file that `--pid` names, if any.
pub(crate) struct PidFile(Option<Output>);

impl PidFile {
    /// Nothing is opened after this, so it lets go of what was inherited.
    pub(crate) fn open(
        description: &Description,
        inherited: Inherited,
        made: &mut Made,
    ) -> Result<Self> {
        let open = |path| {
            Output::open(path, &inherited, made)
                .context(format_args!("cannot open the PID file {path:?}"))
        };
        let path = description.process.pid_file.as_deref();
        path.map(open).transpose().map(Self).map_err(Into::into)
    }

    pub(crate) fn write(self, pid: Pid) -> Result {
        let mut file = match self.0 {
            None => return Ok(()),
            Some(Output::Inherited(file)) => file,
            Some(Output::Named(file)) => {
                // A pipe has nothing to clear, and refuses.
                let _ = file.set_len(0);
                file
            }
        };
        file.write_all(format!("{pid}\n").as_bytes())
            .context("cannot write the PID file")
            .map_err(Into::into)
    }
}
