fn main() {
    // The dashboard's files are compiled in.
    println!("cargo::rerun-if-changed=ui");
}
