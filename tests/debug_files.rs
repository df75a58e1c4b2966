//! Debug info as distributions ship it. Each test proves that the DWARF was read: the patch with
//! a changed layout is refused for that layout, and the one without is accepted.

mod common;

use common::{Fixture, Hotfix, hotfix, sh};
use hotfix::dwarf::{DebugFiles, DebugInfo, Search};
use hotfix::elf::Binary;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const HEADER: &str = "
struct order { long quantity;
#if FIX == 2
    long discount;
#endif
    long price; struct order *next; const char *customer, *address; };
static inline long total(const struct order *order) { return order->quantity * order->price; }
";
const SHOP: &str = "#include \"order.h\"
static long calls;
long cost(struct order *order) { return total(order) + calls++ + FIX; }
";
const MAIN: &str = "#include \"order.h\"
long cost(struct order *order);
long count(struct order *order) { return order->quantity; }
int main(int argc, char **argv) { return cost((struct order *)argv); }
";

/// A program `shop` of two files, and the patches `1.so`, which is safe, and `2.so`, which is not.
struct Shop(TempDir);

impl Shop {
    fn build(compiler: &str) -> Self {
        let shop = Self(tempfile::tempdir().unwrap());
        for (name, text) in [("order.h", HEADER), ("shop.c", SHOP), ("main.c", MAIN)] {
            std::fs::write(shop.path(name), text).unwrap();
        }
        shop.sh("for n in 1 2; do gcc -g -O2 -shared -fPIC -DFIX=$n shop.c -o $n.so; done");
        shop.sh(&format!("{compiler} -g -O2 -DFIX=0 -c shop.c main.c && {compiler} shop.o main.o -o shop"));
        shop
    }

    /// With its symbols and DWARF moved to `shop.debug`.
    fn stripped(compiler: &str) -> Self {
        let shop = Self::build(compiler);
        shop.sh("objcopy --only-keep-debug shop shop.debug && cp shop unstripped && strip shop");
        shop
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn sh(&self, script: &str) -> String {
        sh(self.0.path(), &format!("set -e; {script}"))
    }

    fn build_id(&self) -> String {
        hex::encode(Binary::open(&self.path("shop")).unwrap().build_id())
    }

    /// Makes `shop.debug` the debug file of a build that differs in one instruction.
    fn rebuild_debug_file(&self, compiler: &str) {
        self.sh(&format!(
            "{compiler} -g -O2 -DFIX=1 shop.c main.c -o other; objcopy --only-keep-debug other shop.debug"
        ));
    }

    fn check(&self, patch: &str) -> Hotfix {
        hotfix("check").arg(self.path("shop")).arg(self.path(patch))
    }

    #[track_caller]
    fn is_understood_with(&self, options: impl Fn(Hotfix) -> Hotfix) {
        options(self.check("1.so")).run().ok().says("cost");
        options(self.check("2.so")).run().exits(3).says("struct order").says("order.h:2");
    }

    #[track_caller]
    fn is_understood(&self) {
        self.is_understood_with(|command| command);
    }

    fn asking(&self, server: &str, command: Hotfix) -> Hotfix {
        command.env("DEBUGINFOD_URLS", server).env("DEBUGINFOD_CACHE_PATH", self.path("cache")).env("NO_PROXY", "*")
    }
}

#[test]
fn compressed_sections() {
    for method in ["zlib", "zlib-gnu", "zstd"] {
        let shop = Shop::build("gcc");
        shop.sh(&format!("cp shop plain; objcopy --compress-debug-sections={method} shop; ! cmp -s shop plain"));
        shop.is_understood();
    }
}

#[test]
fn debug_link_beside_the_program_or_in_dot_debug() {
    for link in ["", "-Wl,--build-id=none"] {
        let shop = Shop::stripped(&format!("gcc {link}"));
        shop.sh("objcopy --add-gnu-debuglink=shop.debug shop");
        shop.is_understood();
        shop.sh("mkdir .debug; mv shop.debug .debug");
        shop.is_understood();
    }
}

#[test]
fn a_linked_file_from_another_build_is_passed_over() {
    for link in ["", "-Wl,--build-id=none"] {
        let shop = Shop::stripped(&format!("gcc {link}"));
        shop.sh("objcopy --add-gnu-debuglink=shop.debug shop");
        shop.rebuild_debug_file(&format!("gcc {link}"));
        shop.check("1.so").run().exits(3).says("is for another build");
    }
}

#[test]
fn debug_file_option() {
    let shop = Shop::stripped("gcc");
    shop.check("1.so").run().exits(3).says("--debug-file");
    shop.is_understood_with(|command| command.arg("--debug-file").arg(shop.path("shop.debug")));
    shop.rebuild_debug_file("gcc");
    shop.check("1.so").arg("--debug-file").arg(shop.path("shop.debug")).run().exits(1).says("is for another build");
}

#[test]
fn a_running_target_takes_the_debug_file_option() {
    let fixture = Fixture::c(
        "//: prepare objcopy --only-keep-debug target ../elsewhere && strip target
        static long calls;
        long answer(long x) { return (calls += x) + 100 * FIX; }",
    );
    let mut target = fixture.start();
    assert_eq!(target.ask(1), "1");
    let attach = hotfix("attach --debug-file").arg(fixture.folder().join("elsewhere"));
    attach.on(&target).arg(fixture.patch(1)).run().ok();
    assert_eq!(target.ask(1), "102");
}

#[test]
fn without_a_build_id_only_the_same_code_proves_a_debug_file() {
    let shop = Shop::stripped("gcc -Wl,--build-id=none");
    shop.is_understood_with(|command| command.arg("--debug-file").arg(shop.path("unstripped")));
    shop.check("1.so").arg("--debug-file").arg(shop.path("shop.debug")).run().exits(1).says("nothing shows");
}

#[test]
fn folders_in_the_targets_root() {
    let shop = Shop::stripped("gcc");
    shop.sh("objcopy --add-gnu-debuglink=shop.debug shop; mv shop.debug hidden");
    let (id, home) = (shop.build_id(), shop.0.path().display());
    let module = Binary::open(&shop.path("shop")).unwrap();
    let knows_cost = || {
        let files = DebugFiles::find(&module, &Search { debug_file: None, root: Some(shop.path("root")) }).unwrap();
        DebugInfo::new(&files).unwrap().is_some_and(|info| info.functions_named("cost").unwrap().len() == 1)
    };
    assert!(!knows_cost());
    let by_id = format!("usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]);
    for place in [by_id, format!("usr/lib/debug/{home}/shop.debug"), format!("{home}/.debug/shop.debug")] {
        shop.sh(&format!("rm -rf root; install -D hidden root/{place}"));
        assert!(knows_cost(), "{place}");
    }
}

#[test]
#[ignore = "needs libc6-dbg"]
fn the_distributions_own_debug_package() {
    let libc = Binary::open(Path::new("/lib/x86_64-linux-gnu/libc.so.6")).unwrap();
    let info = DebugInfo::new(&DebugFiles::find(&libc, &Search::default()).unwrap()).unwrap().unwrap();
    assert_eq!(info.functions_named("_int_malloc").unwrap()[0].unit_file, "malloc.c");
}

#[test]
fn type_units() {
    for version in [4, 5] {
        Shop::build(&format!("gcc -gdwarf-{version} -fdebug-types-section")).is_understood();
    }
}

#[test]
fn link_time_optimisation() {
    Shop::build("gcc -flto -O2 -g -fno-inline -rdynamic").is_understood();
}

#[test]
fn sixty_four_bit_dwarf() {
    Shop::build("gcc -gdwarf64").is_understood();
}

#[test]
fn split_dwarf() {
    for flags in ["-gdwarf-4", "-gdwarf-5", "-gdwarf-4 -fdebug-types-section", "-gdwarf-5 -fdebug-types-section"] {
        Shop::build(&format!("gcc -gsplit-dwarf {flags}")).is_understood();
    }
}

#[test]
fn a_split_file_from_another_build_is_never_used() {
    let shop = Shop::build("gcc -gsplit-dwarf");
    shop.sh("gcc -gsplit-dwarf -g -O2 -DFIX=2 -c shop.c");
    shop.check("2.so").run().exits(3).says("shop.dwo");
}

#[test]
#[ignore = "needs clang and llvm-dwp"]
fn split_dwarf_in_a_package() {
    for compiler in ["gcc -gdwarf-4", "gcc -gdwarf-4 -fdebug-types-section", "clang -gdwarf-4", "clang -gdwarf-5"] {
        let shop = Shop::build(&format!("{compiler} -gsplit-dwarf"));
        shop.is_understood();
        shop.sh("$(clang -print-prog-name=llvm-dwp) shop.dwo main.dwo -o shop.dwp; rm *.dwo");
        shop.is_understood();
    }
}

#[test]
#[ignore = "needs dwz"]
fn dwz_within_a_file_and_across_files() {
    for options in ["", "-m common.debug -r", "-m common.debug -r --dwarf-5"] {
        let shop = Shop::build("gcc");
        shop.sh(&format!("gcc -g -O2 -DFIX=1 shop.c main.c -o other; dwz {options} shop other"));
        shop.is_understood();
        if !options.is_empty() {
            shop.sh("rm common.debug");
            shop.check("1.so").run().exits(3).says("needs common.debug");
        }
    }
}

/// Answers each request with `body`, and returns its URL and the request lines that it gets.
fn serve(body: Vec<u8>) -> (String, std::sync::mpsc::Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let (sender, requests) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            _ = sender.send(lines.collect::<Vec<_>>().remove(0));
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
            _ = stream.write_all(&[head.as_bytes(), &body].concat());
        }
    });
    (url, requests)
}

#[test]
fn debuginfod_is_asked_once() {
    let shop = Shop::stripped("gcc");
    let (url, requests) = serve(std::fs::read(shop.path("shop.debug")).unwrap());
    shop.is_understood_with(|command| shop.asking(&url, command));
    assert_eq!(
        requests.try_iter().collect::<Vec<_>>(),
        [format!("GET /buildid/{}/debuginfo HTTP/1.1", shop.build_id())]
    );
}

#[test]
fn a_server_that_sends_another_build_is_passed_over() {
    let shop = Shop::stripped("gcc");
    let (right, _) = serve(std::fs::read(shop.path("shop.debug")).unwrap());
    shop.rebuild_debug_file("gcc");
    let (wrong, _) = serve(std::fs::read(shop.path("shop.debug")).unwrap());
    shop.asking(&wrong, shop.check("1.so")).run().exits(3).says("another build");
    assert_eq!(shop.sh("find cache -type f"), "");
    shop.is_understood_with(|command| shop.asking(&format!("{wrong} {right}"), command));
}

#[test]
#[ignore = "needs debuginfod and unshare"]
fn the_real_debuginfod() {
    let shop = Shop::stripped("gcc");
    shop.sh("mkdir served; mv shop.debug served");
    // The server listens on every interface, so it runs in a network namespace that has only loopback.
    let script = format!(
        "ip link set lo up
         DEBUGINFOD_URLS= debuginfod -d :memory: -p 8002 -F served 2>log & trap \"kill $!\" EXIT
         for try in $(seq 100); do '{}' check shop 1.so && exit; sleep 0.1; done; cat log; exit 1",
        common::hotfix_path().display()
    );
    let mut command = Hotfix(Command::new("unshare"));
    command.0.args(["-rn", "sh", "-ec", &script]).current_dir(shop.0.path());
    shop.asking("http://127.0.0.1:8002", command).run().ok().says("cost");
}
