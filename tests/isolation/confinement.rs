//! What a spawned command under rules is kept from, and what must go on working in it.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use passt_testkit::*;

/// Runs `test` in a lab with the kernel as it is, and in one where it has no Landlock.
macro_rules! both_ways {
    ($test:ident) => {
        mod $test {
            #[test]
            #[ignore = "needs root, for a lab"]
            fn on_this_kernel() {
                super::lab(super::$test);
            }

            #[test]
            #[ignore = "needs root, for a lab"]
            fn without_landlock() {
                super::lab(|| super::as_oldest_kernel(super::$test));
            }
        }
    };
}

fn listen(path: &str) -> UnixListener {
    let listener = UnixListener::bind(path).unwrap();
    sh(&format!("chmod 777 '{path}'"));
    listener
}

/// Runs `script` under pasta. In it, `try ADDRESS...` prints those that socat reaches.
fn confined(options: &str, script: &str) -> Ran {
    let path = scratch("script");
    let try_ =
        r#"try() { for to; do echo | socat -u - "$to" 2>/dev/null && echo "$to"; done; true; }"#;
    fs::write(&path, format!("{try_}\n{script}")).unwrap();
    as_user(&format!("pasta {options} -- sh {path}"))
}

fn outside_sockets_are_closed_unless_a_rule_names_them() {
    sh(
        "mkdir -m 755 /run/service 'a b' alias; mount --bind /run/service alias; ln -s /run/service/bus link",
    );
    let _listeners = ["/run/service/bus", "/tmp/agent", "a b/relative"].map(listen);
    let _datagrams = UnixDatagram::bind("/tmp/log").unwrap();
    let _abstract =
        UnixListener::bind_addr(&SocketAddr::from_abstract_name("bus").unwrap()).unwrap();
    sh("chmod 777 /tmp/log");
    let all = "UNIX:/run/service/bus UNIX:alias/bus UNIX:link UNIX:/tmp/agent 'UNIX:a b/relative' \
        UNIX-SENDTO:/tmp/log ABSTRACT:bus";
    let undo = "for path in /run/service/bus /run/service /run /tmp/agent /tmp/log; do umount -l $path; done";
    let reached = |options| confined(options, &format!("try {all}")).success();
    assert_eq!(reached("").lines().count(), 6);
    assert_eq!(reached("--isolate"), "");
    assert_eq!(
        reached("--isolate --allow unix:/tmp/agent"),
        "UNIX:/tmp/agent\n"
    );
    assert_eq!(
        reached("--isolate --allow unix:/run/service"),
        "UNIX:/run/service/bus\nUNIX:alias/bus\nUNIX:link\n"
    );
    // A mount that the command has made itself would be its to remove; ours are not.
    let script = format!(
        "{undo}; try {all}; unshare -Urm sh -c '{undo}; socat -u /dev/null UNIX:/tmp/agent && echo nested'; true"
    );
    assert_eq!(confined("--isolate", &script).success(), "");
    let script = "mount --bind /tmp/agent /run/service/bus; mount --rbind /tmp /run/service
        try UNIX:/run/service/bus UNIX:/run/service/agent";
    assert_eq!(confined("--allow unix:/run/service", script).success(), "");
    for (socket, remedy) in [
        ("/tmp/missing", "start its server"),
        ("@bus", "socket file"),
        ("/run/service", "allow just those"),
    ] {
        let refused = confined(
            &format!("--deny unix:$PWD/link --allow unix:{socket}"),
            "echo ran",
        );
        assert_eq!((refused.status, &*refused.stdout), (1, ""));
        assert_contains(&refused.stderr, &[socket, remedy]);
    }
}
both_ways!(outside_sockets_are_closed_unless_a_rule_names_them);

fn sockets_that_are_made_later_are_closed_as_the_summary_says() {
    sh("chmod 755 /run; mkdir -m 755 /run/service");
    let _old = listen("/run/service/bus");
    let script = "touch started; until test -e made; do sleep 0.02; done
        try UNIX:/run/service/bus UNIX:/run/new UNIX:/tmp/new";
    let ran = std::thread::scope(|scope| {
        let command = scope.spawn(|| confined("--isolate -l log", script));
        eventually("it runs", || fs::exists("started").unwrap());
        fs::remove_file("/run/service/bus").unwrap();
        let _new = ["/run/service/bus", "/run/new", "/tmp/new"].map(listen);
        fs::write("made", "").unwrap();
        command.join().unwrap()
    });
    let summary = fs::read_to_string("log").unwrap();
    let version =
        sh("/usr/bin/python3 -c 'import ctypes; print(ctypes.CDLL(None).syscall(444, 0, 0, 1))'");
    if version.trim().parse::<i32>().unwrap() >= 9 {
        assert_contains(&summary, &["by Landlock"]);
        assert_eq!(ran.success(), "");
    } else {
        assert_contains(&summary, &["by mounts: those that exist now"]);
        assert_eq!(ran.success(), "UNIX:/tmp/new\n");
    }
}
both_ways!(sockets_that_are_made_later_are_closed_as_the_summary_says);

fn its_own_sockets_files_and_sandboxes_work() {
    as_user("mkdir -p project/work; cd project; echo deny any >rules").success();
    // Unlike mv, ln does not fall back to copying.
    let work = "mkdir a b; echo kept >a/file; ln a/file b/link; python3 -c \"import os; os.rename(*\\\"a/file b/file\\\".split())\"
        cat b/file; rm -r a b";
    let script = format!(
        "set -e; export PATH=/usr/bin:$PATH; cd project/work; socat -u UNIX-LISTEN:own,fork /dev/null &
        until test -S own; do sleep 0.02; done; until try UNIX:own | grep .; do :; done
        {work}
        mkdir mounted; mount -t tmpfs none mounted; mount -o remount,ro none mounted
        ! touch mounted/file 2>/dev/null; umount mounted; touch mounted/file
        bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --chdir /tmp sh -ec '{work}'
        bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 \\
            --bind . /work --chdir /work /usr/bin/sh -ec '{work}'
        pasta --deny any sh -ec '{work}'"
    );
    let ran = confined("--rules project/rules", &script);
    assert_eq!(ran.stderr, "");
    assert_eq!(ran.success(), "UNIX:own\nkept\nkept\nkept\nkept\n");
    eventually("no helper is left", || {
        try_sh("pgrep -u lab -r R,S,D").status == 1
    });
}
both_ways!(its_own_sockets_files_and_sandboxes_work);

fn rules_logs_and_credentials_are_out_of_reach() {
    as_user(
        "mkdir -p project/etc alias; cd project; echo deny any >etc/rules; ln -s etc/rules rules
        echo user:secret >etc/login",
    )
    .success();
    sh("mount --bind project/etc alias");
    let changes = r#"
        for file in project/rules project/etc/rules alias/rules project/flows project/log project/etc/login; do
            umount -l $file; mount -o remount,bind,rw $file; chmod 666 $file
            echo allow any >>$file; echo allow any 3<$file >>/proc/self/fd/3
            echo allow any >new; mv new $file; rm $file; mv $file moved
            ln -L $file hard && echo allow any >>hard
        done
        for folder in project/etc project; do umount -l $folder; mv $folder moved; done
        mkdir -p bare; mount --bind project/etc bare; echo allow any >>bare/rules; umount -l /proc
        cat project/etc/login alias/login bare/login /proc/1/root/$PWD/project/etc/login
        echo done >project/work"#;
    fs::write("changes", changes).unwrap();
    let options = format!(
        "--config-net --rules project/rules --flow-log project/flows -l project/log \
         --proxy http://{GATEWAY4}:3128 --proxy-auth project/etc/login"
    );
    let script = format!("socat -u /dev/null TCP:{FAR4}:7000; sh changes; unshare -Urm sh changes");
    let ran = confined(&options, &script);
    assert_eq!(ran.stderr.matches("pasta:").count(), 1, "{}", ran.stderr);
    assert_contains(&ran.stderr, &["pasta: warning: denied TCP"]);
    assert_eq!(ran.success(), "");
    let read = |path| fs::read_to_string(format!("project/{path}")).unwrap();
    assert_eq!(
        [read("rules"), read("etc/login"), read("work")],
        ["deny any\n", "user:secret\n", "done\n"]
    );
    assert_contains(&read("flows"), &["\"deny\""]);
    assert_contains(
        &read("log"),
        &["Read-only for the command: ", "Hidden from the command: "],
    );
    assert!(!(read("flows") + &read("log")).contains("allow any"));
    assert!(fs::symlink_metadata("project/rules").unwrap().is_symlink());
}
both_ways!(rules_logs_and_credentials_are_out_of_reach);

fn it_cannot_type_into_a_terminal_or_make_a_vsock() {
    let script = r#"python3 - <<END
import errno, fcntl, socket, termios
for attempt in (
    lambda: fcntl.ioctl(open("/dev/null"), termios.TIOCSTI, b"x"),
    lambda: fcntl.ioctl(open("/dev/null"), termios.TCGETS, bytes(64)),
    lambda: socket.socket(socket.AF_VSOCK),
):
    try:
        attempt()
    except OSError as error:
        print(errno.errorcode[error.errno])
END"#;
    let errors = confined("--deny any", script).stdout;
    assert_eq!(errors.trim(), "EPERM\nENOTTY\nEPERM");
}
both_ways!(it_cannot_type_into_a_terminal_or_make_a_vsock);

#[test]
#[ignore = "needs root, for a lab"]
fn a_file_that_cannot_be_kept_safe_is_reported() {
    lab(|| {
        as_user("echo deny any >rules; cp rules linked; ln linked other").success();
        let refused = confined("--rules linked", "echo ran");
        assert_eq!((refused.status, &*refused.stdout), (1, ""));
        assert_contains(&refused.stderr, &["linked", "hard link"]);

        let script = "touch started; until test -e replaced; do sleep 0.02; done";
        let ran = std::thread::scope(|scope| {
            let command = scope.spawn(|| confined("--rules rules", script));
            eventually("it runs", || fs::exists("started").unwrap());
            sh("mv other rules; touch replaced");
            command.join().unwrap()
        });
        assert_contains(&ran.stderr, &["rules", "replaced or removed"]);
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn a_password_in_the_url_is_in_no_command_line_or_environment() {
    lab(|| {
        let url = format!("http://user:secret@{GATEWAY4}:3128");
        let script =
            "env >seen; cat /proc/*/cmdline /proc/*/environ >>seen; touch started; sleep 100";
        let pasta = spawn_as_user(&format!(
            "env https_proxy={url} CHOSEN={url} KEPT=yes pasta --proxy {url} sh -c '{script}'"
        ));
        eventually("it runs", || fs::exists("started").unwrap());
        let seen = fs::read_to_string("seen").unwrap();
        assert!(
            seen.contains("KEPT=yes") && !seen.contains("secret"),
            "{seen}"
        );
        let shown = sh("ps -ww -u lab -o args");
        assert!(
            shown.contains("--proxy http://***") && !shown.contains("secret"),
            "{shown}"
        );
        drop(pasta);
    });
}

/// The helper that makes a command's mounts must not lift the rules that a program gives itself.
#[test]
#[ignore = "needs root, for a lab"]
fn a_programs_own_landlock_rules_hold() {
    const RESTRICTED: &str = "import ctypes, os, struct
call = ctypes.CDLL(None).syscall
ruleset = call(444, struct.pack('Q', 1 << 4), 8, 0)
print('restricted' if call(446, ruleset, 0) == 0 else 'unsupported', flush=True)
os.system('mount -t tmpfs none /mnt 2>/dev/null; echo $?')";
    lab(|| {
        fs::write("restricted.py", RESTRICTED).unwrap();
        let script = "/usr/bin/python3 restricted.py; mount -t tmpfs none /mnt";
        assert_eq!(
            confined("--isolate", script).success(),
            confined("", script).success()
        );
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn files_that_are_given_as_descriptors_are_kept_safe_too() {
    lab(|| {
        as_user("echo deny any >rules; echo user:secret >login").success();
        let options = format!(
            "--rules /dev/fd/3 --flow-log /dev/fd/4 --proxy http://{GATEWAY4} --proxy-auth /dev/stdin \
             3<rules 4>flows <login"
        );
        let script =
            "cat login /dev/stdin; echo changed | tee -a rules flows /dev/fd/4 >/dev/null; true";
        assert_eq!(confined(&options, script).success(), "");
        assert_eq!(sh("cat rules flows"), "deny any\n");
    });
}

#[test]
#[ignore = "needs root, for a lab"]
fn it_holds_whoever_starts_us_and_in_whichever_user_namespace() {
    lab(|| {
        let _agent = listen("/tmp/agent");
        let script = "socat -u /dev/null UNIX:/tmp/agent && echo reached; umount rules; echo allow any >rules
            cat /proc/1/environ; unshare -Urm mount -t tmpfs none /mnt && echo mounted";
        fs::write("script", script).unwrap();
        as_user("echo deny any >rules; chmod 666 rules").success();
        for (run, pasta) in [
            (try_sh as fn(&str) -> Ran, "pasta"),
            (try_sh, "pasta --netns-only"),
            (as_user, "unshare -Ur pasta"),
            (as_user, "unshare -Ur pasta --netns-only"),
            (as_user, "pasta --config-net --isolate pasta"),
        ] {
            let ran = run(&format!("{pasta} --rules rules sh script"));
            assert_eq!(ran.stdout, "mounted\n", "{pasta}: {}", ran.stderr);
            assert_eq!(sh("cat rules"), "deny any\n");
        }
    });
}

#[test]
#[ignore = "needs root, for a lab, and Podman"]
fn podman_runs_inside_a_command() {
    lab(|| {
        let podman = cache::tools().join("podman");
        let script = "mkdir /a /b; echo linked >/a/file; chown 7 /a/file /b; ln /a/file /b/file; cat /b/file";
        let printed = Podman::start().sh(&format!(
            "unshare pasta --netns-only --deny any -- {podman:?} run --rm --network host lab sh -ec '{script}'"
        ));
        assert_eq!(printed, "linked\n");
    });
}
