# A tokio service on two worker threads. One connection stays open throughout, and its task counts the orders.
# Versions: 1 fixes a plain function; 2 an async fn's body; 3 adds an await; 4 holds one more variable across an await;
# 5 moves an await; 6 is 1 and 2 under a new version number; 7 edits the loop of the connection's own task.
# A new version number regroups the codegen units and so changes what main has inlined, for which 6 may be refused.
#: launch python3 client.py
#: ask 5 => order 1 costs 51
#: attach 1
#: ask 5 => order 2 costs 101
#: detach
#: ask hold 5 => sent
#: attach 2
#: ask release => order 3 costs 52
#: ask hold 5 => sent
#: detach
#: ask release => order 4 costs 51
#: ask hold 5 => sent
#: refuse 3 naming quote
#: refuse 4 naming quote
#: refuse 5 naming quote
#: attach 7
#: ask release => order 5 comes to 51
#: detach
#: cycles 3
#: ask 5 => order 6 costs 51
#: attach-or-refuse 6 naming main
#: ask 5 => order 7 costs 102
#: detach
mkdir src
cat >Cargo.toml <<'TOML'
[package]
name = "shop"
version = "0.1.0"
edition = "2021"
[dependencies]
tokio = { version = "=1.55.1", features = ["rt-multi-thread", "net", "io-util"] }
[profile.release]
debug = true
[workspace]
TOML
cat >original.rs <<'RUST'
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

fn price(count: u64) -> u64 {
    count * 10
}

async fn quote(link: &mut BufReader<TcpStream>, count: u64) -> std::io::Result<u64> {
    let net = price(count);
    link.write_all(b"confirm\n").await?;
    link.read_u8().await?;
    Ok(net + 1)
}

async fn serve(mut link: BufReader<TcpStream>) -> std::io::Result<()> {
    for order in 0u64.. {
        let mut line = String::new();
        link.read_line(&mut line).await?;
        let total = quote(&mut link, line.trim().parse().unwrap_or(0)).await?;
        link.write_all(format!("order {order} costs {total}\n").as_bytes()).await?;
    }
    Ok(())
}

fn main() -> std::io::Result<()> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_io().build()?.block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        println!("{}", listener.local_addr()?.port());
        loop {
            tokio::spawn(serve(BufReader::new(listener.accept().await?.0)));
        }
    })
}
RUST
build() {
    sed "$2" original.rs >src/main.rs
    cargo build -q --release --target-dir build
    install -D build/release/shop "$OUT/$1/target"
}
build 0 ''
build 1 's/count \* 10/count * 20/'
build 2 's/net + 1/net + 2/'
build 3 's/^    link.read_u8.*/    link.flush().await?;\n&/'
build 4 's/^    let net.*/&\n    let tax = net \/ 5;/; s/net + 1/net + tax/'
build 5 '/confirm/{h;d}; /read_u8/G'
build 7 's/costs/comes to/'
sed -i 's/"0.1.0"/"0.2.0"/' Cargo.toml
build 6 's/count \* 10/count * 20/; s/net + 1/net + 2/'
cat >"$OUT/0/client.py" <<'PYTHON'
import socket, subprocess, sys
shop = subprocess.Popen("./target", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
link = socket.create_connection(("127.0.0.1", int(shop.stdout.readline()))).makefile("rw")
def send(text):
    link.write(text)
    link.flush()
    return link.readline().strip()
def ask(words):
    if words != ["release"]:
        assert send(words[-1] + "\n") == "confirm"
    return "sent" if words[0] == "hold" else send("y")
# Once this is answered, the service has opened all its files.
assert send("0\n") == "confirm" and send("y") == "order 0 costs 1"
print("ready", flush=True)
for line in sys.stdin:
    print(ask(line.split()), flush=True)
PYTHON
