//! `pesto -A` and `-D` with outbound rules.

use serde_json::json;

use super::*;

fn pesto(options: &str) -> Ran {
    as_user(&format!("pesto {options} control"))
}

#[test]
#[ignore = "needs root, for a lab"]
fn single_rules_come_and_go_and_an_allow_list_stays_one() {
    lab(|| {
        let [first, second] = [7000, 7001].map(|port| format!("tcp:{FAR4}:{port}"));
        let guest = steered(Link::Tap, &format!("--allow {first} --flow-log flows"));
        let ends = guest.pair(REMOTE, (FAR4, 7000));
        pesto(&format!("-A --allow {second}")).success();
        chat(&ends);
        chat(&guest.pair(REMOTE, (FAR4, 7001)));
        pesto(&format!("-D --allow {first} --allow {second}")).success();
        assert_reset(&ends.0);
        assert_refused(&guest, FAR4, 7002);
        pesto(&format!("-D --allow {first}")).failure(&["there is no rule"]);
        pesto("-D --deny any").failure(&["--allow any"]);
        pesto("--deny lan -A --deny host").failure(&["before each"]);
        pesto("--allow any").success();

        let lines = await_logged("rules", 3);
        assert_eq!(lines[0]["added"], json!([format!("allow {second}")]));
        assert_eq!(lines[1]["removed"].as_array().unwrap().len(), 2);
        assert_eq!((lines.len(), &lines[2]["replaced"]), (3, &json!(true)));
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn an_addition_to_a_long_block_list_closes_nothing_else() {
    lab(|| {
        sh("seq -f host-%g.example.org 5000 >list");
        let guest = steered(Link::Tap, "--isolate --deny @list");
        pesto("-A --allow good.test -D --deny host-4000.example.org").success();
        let policy = status("control")["policy"].take();
        assert_eq!(
            (policy.as_array().unwrap().len(), &policy[0]),
            (5003, &json!("allow good.test"))
        );
        chat(&guest.pair(REMOTE, (FAR4, 7000)));
        assert_refused(&guest, "192.0.2.1", 7001);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn additions_at_the_same_time_all_count() {
    lab(|| {
        let _guest = steered(Link::Tap, "--deny any");
        as_user("seq 20 | xargs -P 20 -I N pesto -A --allow host-N.example.org control").success();
        assert_eq!(status("control")["policy"].as_array().unwrap().len(), 21);
    });
}
