import assert from "node:assert/strict";
import { ReachError } from "reach-client";
import { fails, withMesh } from "./mesh.js";

await withMesh("whom a call goes to, and as whom it is made", (mesh, test) => {
  const { call, tasks } = mesh.client;

  async function answerers(capability, options) {
    return new Set(await Promise.all(Array.from({ length: 30 }, () => call(capability, {}, options))));
  }

  test("providers limit a call", async () => {
    for (const id of ["team-a", "one", "other"]) await mesh.agent(id, { work: () => id });
    assert.deepEqual(await answerers("work", { providers: ["team-*", "one"] }), new Set(["team-a", "one"]));
    assert.equal((await tasks.submit("work", {}, { providers: ["other"] })).agent, "other");
    for (const providers of [["nobody"], []]) await fails(call("work", {}, { providers }), ReachError);
  });

  test("an agent without a token gets no call for a protected capability, even if that is its id", async () => {
    await mesh.agent("sign", { sign: () => "stranger" });
    await mesh.agent("notary", { sign: () => "notary" }, { token: mesh.token("notary") });
    assert.deepEqual(await answerers("sign"), new Set(["notary"]));
  });

  test("a client without a token takes none from the data folder", async () => {
    const source = `
      import { jobs } from "reach-client";
      await jobs.submit({ command: "true" }).catch(({ code }) => console.log(code));`;
    assert.equal(await mesh.node(source).output(), "token_required\n");
  });
});
