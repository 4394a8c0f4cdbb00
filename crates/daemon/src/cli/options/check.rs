//! What options imply and exclude, once all of them are known.

use std::ffi::OsString;

use passt_inany::Prefix;

use super::{Mode, Options};
use crate::error::{Context, Result, ensure};

impl Options {
    pub(super) fn new(mode: Mode) -> Self {
        let mut options = Self {
            mode,
            ..Self::default()
        };
        options.dns.advertise_servers = mode == Mode::Passt;
        options.dns.advertise_search = mode == Mode::Passt;
        options
    }

    pub(super) fn finish(&mut self, operands: Vec<OsString>) -> Result {
        self.take_operands(operands)?;
        self.imply();
        self.refuse_conflicts()
    }

    fn take_operands(&mut self, operands: Vec<OsString>) -> Result {
        if let (Some(_), Some(first)) = (&self.container.netns, operands.first()) {
            return Err(
                format!("--netns names the namespace, so {first:?} cannot be given too").into(),
            );
        }
        let is_number = |text: &&str| !text.is_empty() && text.bytes().all(|c| c.is_ascii_digit());
        if let [only] = &operands[..]
            && let Some(digits) = only.to_str().filter(is_number)
        {
            let pid = super::values::number(digits, 1..=i32::MAX);
            self.container.pid = Some(pid.context(format_args!("invalid PID '{digits}'"))?);
        } else {
            self.container.command = operands;
        }
        Ok(())
    }

    fn imply(&mut self) {
        self.process.foreground |= self.spawns();
        self.guest.no_ndp |= self.traffic.no_icmp;
        let has_tap = self.vm.fd.is_none() && !self.container.splice_only;
        self.container.configure |= self.spawns() && has_tap && self.is_fenced();
        self.guest.no_ra |= self.container.configure;
        self.traffic.no_map_gateway |= self.traffic.isolate;
        self.traffic.host_lo_to_ns_lo |= self.container.splice_only;
        if let (Some(address), Some(length)) = (self.families.v4.address, self.guest.netmask) {
            self.families.v4.address = Prefix::new(address.addr(), length);
        }
    }

    fn refuse_conflicts(&self) -> Result {
        let Self {
            container,
            traffic,
            vm,
            ..
        } = self;
        let no_copy = container.no_copy_addresses || container.no_copy_routes;
        let migrates = vm.repair_socket.is_some() || vm.migrate_exit || vm.migrate_no_linger;
        let conflicts = [
            (
                self.guest.netmask.is_some() && self.families.v4.has_length,
                "--netmask cannot be given with --address ADDR/LEN: choose one",
            ),
            (
                traffic.no_splice && container.splice_only,
                "--no-splice cannot be given with --splice-only: nothing would be left",
            ),
            (
                traffic.no_splice && traffic.host_lo_to_ns_lo,
                "--no-splice cannot be given with --host-lo-to-ns-lo, which needs splicing",
            ),
            (
                no_copy && !container.configure,
                "--no-copy-addrs and --no-copy-routes need --config-net",
            ),
            (
                vm.fd.is_some() && (container.configure || container.splice_only),
                "--fd replaces the tap, so it cannot be given with --config-net or --splice-only",
            ),
            (
                migrates && !vm.vhost_user,
                "--repair-path, --migrate-exit and --migrate-no-linger need --vhost-user",
            ),
            (
                self.log.stats_seconds > 0 && !self.process.foreground,
                "--stats prints to the terminal, so it needs --foreground",
            ),
        ];
        conflicts
            .into_iter()
            .try_for_each(|(is_met, message)| ensure(!is_met, message))
    }
}
