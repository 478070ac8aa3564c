import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { withMesh } from "./mesh.js";

const manual = readFileSync("typescript.md", "utf8");
const snippets = Array.from(manual.matchAll(/^```ts\n(.*?)^```/gms), ([, source]) => source);

await withMesh("the manual's snippets", (mesh, test) => {
  test("compile under strict tsc against the installed declarations", () => {
    assert.ok(snippets.length > 0);
    const files = snippets.map((source, number) => mesh.write(`snippet-${number}.ts`, source));
    const flags = ["--strict", "--skipLibCheck", "--types", "node", "--lib", "es2022", "--target", "es2022"];
    const { status, stdout } = spawnSync("tsc", [...flags, "--module", "node16", ...files], { encoding: "utf8" });
    assert.equal(status, 0, stdout);
  });

  test("run, and print what their comments say", async () => {
    mesh.reach(["worker", "--gpus", "none"]);
    mesh.write("experiment/train.sh", "echo training; echo 0.97 >accuracy.txt");
    for (const [number, source] of snippets.entries()) {
      const running = mesh.node(readFileSync(mesh.path(`snippet-${number}.js`)), { REACH_TOKEN: mesh.operatorToken });
      const [, agent] = source.match(/new Agent\("(.*?)"/) ?? [];
      if (source.includes("agent.run()")) {
        await mesh.untilLive(agent);
        continue;
      }
      const promised = Array.from(source.matchAll(/\/\/ → (.*)/g), ([, lines]) => lines.split(", then ")).flat();
      assert.deepEqual((await running.output()).trimEnd().split("\n"), promised);
    }
  });
});
