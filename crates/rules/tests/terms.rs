//! The suffixes `via`, `to` and `upload`.

use passt_rules::{Pattern, Policy, parse_size};

#[test]
fn suffixes_read_back_and_show_credentials_only_on_request() {
    for (text, shown) in [
        (
            "a.test VIA HTTP://me:s%40id@Proxy.test  upload 1024k",
            "a.test via http://proxy.test:80 upload 1M",
        ),
        (
            "udp:a.test:53 upload 1500 to [::1]:5353",
            "udp:a.test:53 to [::1]:5353 upload 1500",
        ),
        (
            "tcp:db.internal:5432 to unix:/run/Db.socket",
            "tcp:db.internal:5432 to unix:/run/Db.socket",
        ),
        ("nas.test upload 2GiB in lan", "nas.test in lan upload 2G"),
    ] {
        let pattern: Pattern = text.parse().unwrap();
        assert_eq!(pattern.to_string(), shown);
        assert_eq!(format!("{pattern:#}").parse(), Ok(pattern));
    }
}

#[test]
fn a_bad_suffix_names_its_remedy_and_no_password() {
    for (line, remedy) in [
        ("allow a.test via me:secret@proxy.test", "must begin with"),
        ("allow a.test via", "must begin with"),
        (
            "allow a.test through http://me:secret@proxy.test",
            "via URL",
        ),
        (
            "allow a.test to 127.0.0.1:1 via http://me:secret@proxy.test",
            "one of",
        ),
        ("alow a.test via http://me:secret@proxy.test", "allow RULE"),
        ("allow http://me:secret@proxy.test", "is a URL"),
        ("allow a.test to localhost:80", "127.0.0.1:8080"),
        ("allow a.test to unix:db.socket", "absolute path"),
        ("allow a.test upload 1.5M", "500K"),
        (
            "allow udp:a.test via http://me:secret@proxy.test",
            "need TCP",
        ),
        ("deny a.test upload 1M", "neither a deny"),
        ("ask dns:a.test", "allow it or deny it"),
    ] {
        let error = Policy::default()
            .push_lines(line.as_bytes())
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(remedy) && !error.contains("secret"),
            "{line}: {error}"
        );
    }
    for size in ["0", "", "K", "-1", "1X", "1iB", "99999999999T"] {
        assert!(parse_size(size).is_err(), "{size}");
    }
}
