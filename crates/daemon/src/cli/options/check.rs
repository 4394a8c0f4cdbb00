//! What options imply and exclude, once all of them are known.

use std::ffi::OsString;

use passt_inany::Prefix;
use passt_rules::Direction;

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
        let wants_network = self.is_fenced() || self.container.keep_id;
        self.container.configure |=
            self.spawns() && self.serves_namespace() && has_tap && wants_network;
        self.dns.advertise_servers |= self.container.vm_tap.is_some();
        self.dns.advertise_search |= self.container.vm_tap.is_some();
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
        let has_own_user = self.spawns() && container.userns.is_none() && !container.netns_only;
        let is_for_namespace = container.configure
            || container.tap_name.is_some()
            || container.tap_mac.is_some()
            || traffic.host_lo_to_ns_lo
            || vm.fd.is_some()
            || (traffic.ports.iter()).any(|spec| spec.direction == Direction::Outbound);
        let conflicts = [
            (
                (container.keep_id || container.vm_tap.is_some()) && !has_own_user,
                "--keep-id and --vm-tap are for a command in new namespaces: give no PID, --netns, --userns or --netns-only",
            ),
            (
                container.vm_tap.is_some() && is_for_namespace,
                "with --vm-tap the guest is a VM, which configures itself: leave out --config-net, -I, --ns-mac-addr, -T, -U, --host-lo-to-ns-lo, --splice-only and --fd",
            ),
            (
                traffic.fail_on_deny && !self.process.foreground,
                "--fail-on-deny sets the exit status, so it needs a command or --foreground",
            ),
            (
                self.process.ready_fd.is_some() && self.process.ready_fd == vm.fd,
                "--ready-fd and --fd name the same descriptor: give each its own",
            ),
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
