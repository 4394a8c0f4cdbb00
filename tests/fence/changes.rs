//! New rules through pesto.

use serde_json::json;

use super::*;

on_links!(new_rules_reset_only_what_they_deny: tap Tap, vhost_user VhostUser);

#[test]
#[ignore = "needs root, for a lab"]
fn an_allow_list_ends_web_connections_that_were_read_leniently() {
    lab(|| {
        internet();
        let guest = informed(Link::Tap, "--deny bad.test -c control");
        assert_eq!(guest.ask(FORWARDER, "good.test"), FAR4.to_string());
        let (near, far) = guest.pair(REMOTE, (FAR4, 80));
        assert_passes(&near, &far, &request("good.test"));
        as_user("pesto --allow good.test control").success();
        assert_reset(&far);
    });
}

fn new_rules_reset_only_what_they_deny(link: Link) {
    internet();
    let (control, flows) = (scratch("control"), scratch("flows"));
    let rules = "--allow good.test --allow bad.test --deny any";
    let guest = informed(
        link,
        &format!("--isolate {rules} -c {control} --flow-log {flows} -t 2222:22"),
    );
    assert_eq!(guest.ask(FORWARDER, "bad.test"), OTHER4);
    let [stays, goes] = [("good.test", 80), ("bad.test", 81)].map(|(host, port)| {
        let (near, far) = guest.pair(REMOTE, (FAR4, port));
        assert_passes(&near, &far, &request(host));
        (near, far)
    });
    let inbound = REMOTE.pair_via((HOST4, 2222), &guest, (HOST4, 22));
    let (client, server) = (guest.udp_to((OTHER4, 123)), REMOTE.udp((OTHER4, 123)));
    round_trip(&client, &server, 100);
    let before = status(&control);
    assert_eq!(before["policy_counts"], json!([3, 2, 0, 0, 0]));
    assert!(
        before["flows"]
            .as_array()
            .unwrap()
            .iter()
            .any(|flow| flow["name"] == "bad.test")
    );

    as_user(&format!("pesto --allow good.test --deny any {control}")).success();
    assert_reset(&goes.0);
    assert_reset(&goes.1);
    client.send(b"again").unwrap();
    assert_silent(server);
    assert_passes(&stays.0, &stays.1, &request("good.test"));
    chat(&inbound);
    chat(&guest.pair(REMOTE, (FAR4, 7000)));
    assert_eq!(guest.ask(FORWARDER, "bad.test"), REFUSED);
    assert_eq!(
        status(&control)["policy"],
        json!(["allow good.test", "deny any", "deny host", "deny lan"])
    );
    let is_reset =
        |line: &Value| line["guest_peer"] == format!("{FAR4}:81") && line["rule"] == "deny any";
    eventually("it is logged", || {
        logged(&flows, "deny").iter().any(is_reset)
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_first_rule_about_names_closes_every_unwatched_way_to_a_resolver() {
    lab(|| {
        let (zone, control) = (internet(), scratch("control"));
        let guest = fenced(Link::Tap, &format!("-c {control} -T 7000"));
        let [mut stream, mut unused] = [(); 2].map(|()| guest.connect((FORWARDER, 53)).unwrap());
        stream.write_all(&framed(&zone::query("bad.test"))).unwrap();
        assert_eq!(zone::next_outcome(&stream), OTHER4);
        let spliced = guest.pair_via("127.0.0.1:7000", HOST, "127.0.0.1:7000");
        let sockets = [FORWARDER, &FAR4.to_string()].map(|server| guest.udp_to((server, 53)));
        let ask_all = |name| {
            sockets.each_ref().map(|socket| {
                socket.send(&zone::query(name)).unwrap();
                zone::outcome(&receive(socket).0)
            })
        };
        assert_eq!(ask_all("bad.test"), [OTHER4; 2]);
        as_user(&format!("pesto --allow good.test --deny any {control}")).success();
        assert_reset(&stream);
        // Nothing has passed on this one, so it can be read from its start.
        unused
            .write_all(&framed(&zone::query("secret.test")))
            .unwrap();
        assert_eq!(zone::next_outcome(&unused), REFUSED);
        assert_reset(&spliced.0);
        assert_eq!(ask_all("secret.test"), [REFUSED; 2]);
        assert!(!zone.queries().contains("secret"));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_bad_rule_changes_nothing_and_a_doubtful_one_is_warned_of() {
    lab(|| {
        let (control, rules) = (scratch("control"), scratch("rules"));
        let _guest = Guest::pasta(&format!("-c {control} --deny lan"));
        fs::write(&rules, "allow good.test\r\ndeny anything\r\n").unwrap();
        let ran = as_user(&format!("pesto --deny host --rules {rules} {control}"));
        assert_eq!(ran.status, 1);
        assert_contains(&ran.stderr, &[&rules, "line 2", "anything"]);
        assert_eq!(status(&control)["policy"], json!(["deny lan"]));

        fs::write(&rules, "deny any").unwrap();
        let ran = as_user(&format!(
            "pesto --deny host --rules {rules} --allow good.test {control}"
        ));
        assert_contains(&ran.stderr, &["warning", "never match"]);
        let ran = as_user(&format!("pesto --deny lan {control}"));
        assert_eq!(ran.status, 1);
        assert_contains(&ran.stderr, &["allow-list", "--allow any"]);
        assert_eq!(
            status(&control)["policy"],
            json!(["deny host", "deny any", "allow good.test"])
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_name_in_a_request_does_not_keep_open_an_address_that_it_never_had() {
    lab(|| {
        internet();
        let control = scratch("control");
        let rules = "--allow good.test --allow bad.test --deny any";
        let guest = informed(Link::Tap, &format!("{rules} -c {control}"));
        assert_eq!(guest.ask(FORWARDER, "bad.test"), OTHER4);
        let (near, far) = guest.pair(REMOTE, (OTHER4, 80));
        assert_passes(&near, &far, &request("good.test"));
        as_user(&format!("pesto --allow good.test --deny any {control}")).success();
        assert_reset(&near);
        assert_reset(&far);
    });
}
