//! Options that are accepted, for the sake of callers that pass them, but do less than they say.

use crate::Mode;
use passt_inany::Family;

use super::Options;

impl Options {
    pub(crate) fn warnings(&self) -> Vec<String> {
        let mut warnings: Vec<_> = (self.ineffective().into_iter())
            .filter(|(applies, ..)| *applies)
            .map(|(_, option, reason)| format!("{option} has no effect {reason}"))
            .collect();
        if let Some(mtu) = self.mtu_below_ipv6().filter(|_| self.wants(Family::V6)) {
            let least = Family::V6.min_mtu();
            warnings.push(format!(
                "--mtu {mtu} is too small for IPv6, which needs {least}"
            ));
        }
        warnings
    }

    /// Whether it applies, the option, and why.
    #[rustfmt::skip]
    fn ineffective(&self) -> Vec<(bool, &'static str, &'static str)> {
        const NO_TAP: &str = "with --splice-only or --fd, which make no tap";
        const NO_LINK: &str = "with --splice-only, which has no link";
        let Self { container, guest, log, .. } = self;
        let has_no_tap = container.splice_only || self.vm.fd.is_some();
        let has_offloads = self.vm.vhost_user || (self.mode == Mode::Pasta && !has_no_tap);
        let has_control = self.process.control_socket.is_some();
        let has_no_address = self.families.v4.address.is_none();
        let has_dhcp = (self.wants(Family::V4) && !guest.no_dhcp) || (self.wants(Family::V6) && !guest.no_dhcpv6);
        let has_search = self.dns.search.as_ref().is_some_and(|list| !list.is_empty());
        vec![
            (has_search && !self.dns.advertise_search, "--search", "unless it is advertised: see --dhcp-search and --no-dhcp-search"),
            (guest.fqdn.is_some() && (!has_dhcp || container.splice_only), "--fqdn", "without DHCP or DHCPv6"),
            (!guest.boot.is_empty() && (!has_dhcp || container.splice_only), "--dhcp-boot", "without DHCP or DHCPv6"),
            (guest.netmask.is_some() && has_no_address, "--netmask", "without an IPv4 --address"),
            (container.tap_name.is_some() && has_no_tap, "-I (--ns-ifname)", NO_TAP),
            (container.tap_mac.is_some() && has_no_tap, "--ns-mac-addr", NO_TAP),
            (guest.our_mac.is_some() && container.splice_only, "--mac-addr", NO_LINK),
            (guest.mtu.is_some() && container.splice_only, "--mtu", NO_LINK),
            (container.no_netns_quit && self.spawns(), "--no-netns-quit", "with a command, which pasta ends with"),
            (container.no_pidns && !self.spawns(), "--no-pidns", "without a command"),
            (self.traffic.audit && !self.is_fenced() && !has_control, "--audit", "without rules"),
            (self.traffic.fail_on_deny && !self.is_fenced() && !has_control, "--fail-on-deny", "without rules"),
            (self.traffic.ask_timeout.is_some() && !has_control, "--ask-timeout", "without --conf-path"),
            (log.file_limit.is_some() && log.file.is_none(), "--log-size", "without --log-file"),
            (log.flows_limit.is_some() && log.flows.is_none(), "--flow-log-size", "without --flow-log"),
            (self.traffic.no_offloads && !has_offloads, "--no-offloads", "without a tap or vhost-user, which alone have offloads"),
            (self.traffic.no_splice && self.mode == Mode::Passt, "--no-splice", "in passt, which never splices"),
        ]
    }
}
