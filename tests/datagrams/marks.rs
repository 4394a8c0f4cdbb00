//! The DF bit and the hop limit of the guest's datagrams.

use passt_testkit::*;
use socket2::SockRef;

#[test]
#[ignore = "needs root, for a lab"]
fn tracepath_finds_the_hosts_mtu_and_other_programs_lose_nothing() {
    lab(|| {
        let guest = Guest::pasta("");
        for far in FAR {
            let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
            (0..3).for_each(|_| _ = round_trip(&client, &server, 9000));
            assert_contains(
                &guest.sh(&format!("tracepath -n -m 3 {far}")),
                &["Resume: pmtu 1500"],
            );
        }
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_hop_limit_does_not_stick_to_later_datagrams() {
    lab(|| {
        let guest = Guest::pasta("");
        REMOTE.sh("nft 'add table inet f; add chain inet f in { type filter hook input priority 0; }
            add rule inet f in udp dport 7000 ip ttl < 10 drop; add rule inet f in udp dport 7000 ip6 hoplimit < 10 drop'");
        for far in FAR {
            let (client, server) = (guest.udp_to((far, 7000)), REMOTE.udp((far, 7000)));
            for hops in [5, 64, 5, 40] {
                match far.is_ipv4() {
                    true => client.set_ttl(hops).unwrap(),
                    false => SockRef::from(&client).set_unicast_hops_v6(hops).unwrap(),
                }
                client.send(&[hops as u8]).unwrap();
            }
            assert_eq!([receive(&server).0, receive(&server).0], [[64], [40]]);
        }
    });
}
