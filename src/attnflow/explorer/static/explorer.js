// Every page works without this. It adds a slider that acts at once, a word while a page loads,
// and progress that keeps itself up to date.
const busy = document.getElementById("busy");

function announce(address) {
  const loads = /[?&](model|edge|whole)=[^&#]/.test(address) || /\/try\?.*text=[^&#]/.test(address);
  const stays = address.split("#")[0] === location.href.split("#")[0];
  if (!stays) busy.textContent = loads ? "Running the model, which first has to load…" : "Loading…";
}

addEventListener("click", (event) => {
  const link = event.target.closest("a:not([download])");
  if (link && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    announce(new URL(link.getAttribute("href"), location).href);
  }
});
addEventListener("submit", ({ target }) => {
  const given = new URLSearchParams(new FormData(target));
  announce(new URL(`?${given}`, target.action).href);
});
addEventListener("formdata", ({ formData }) => {
  for (const name of new Set(formData.keys())) {
    if (formData.getAll(name).every((value) => value === "")) formData.delete(name);
  }
});
addEventListener("pageshow", () => (busy.textContent = ""));

const slider = document.querySelector("input[name=shown][type=range]");

function withShown(address) {
  const url = new URL(address, location);
  url.searchParams.set("shown", slider.value);
  return url.href;
}

slider?.addEventListener("input", () => {
  slider.nextElementSibling.value = slider.value;
  for (const edge of document.querySelectorAll("#network [data-at]")) {
    edge.setAttribute("display", Number(edge.dataset.at) < slider.valueAsNumber ? "inline" : "none");
  }
});
slider?.addEventListener("change", () => {
  history.replaceState(null, "", withShown(location.href));
  for (const link of document.querySelectorAll("main a")) {
    const address = new URL(link.getAttribute("href"), location);
    if (address.pathname === location.pathname) link.setAttribute("href", withShown(address));
  }
  for (const form of document.forms) {
    if (!form.elements.shown) form.insertAdjacentHTML("beforeend", '<input type="hidden" name="shown">');
    form.elements.shown.value = slider.value;
  }
});

// What the user has opened, scrolled or chosen stays as it is.
function renew(fresh) {
  const main = document.querySelector("main");
  const within = (root, id) => [...root.querySelectorAll(`[id="${id}"] :is(details, a, [tabindex])`)];
  let focused;
  for (const { id } of main.querySelectorAll("section")) {
    const after = within(fresh, id);
    within(main, id).forEach((element, n) => {
      if (!after[n]) return;
      if (element.open) after[n].open = true;
      if (element.contains(document.activeElement)) focused = after[n];
      if (element.scrollLeft) requestAnimationFrame(((x) => () => (after[n].scrollLeft = x))(element.scrollLeft));
    });
    const form = main.querySelector(`[id="${id}"] form`);
    if (form?.contains(document.activeElement)) focused = document.activeElement;
    if (form) fresh.querySelector(`[id="${id}"] form`)?.replaceWith(form);
  }
  main.replaceWith(fresh);
  (focused?.querySelector("summary") ?? focused)?.focus({ preventScroll: true });
}

// While a run is going, the whole page is renewed, so that all its figures are of one moment.
async function keepUp() {
  if (!document.querySelector(".live")) return;
  const began = performance.now();
  if (!document.hidden && !document.querySelector("select:focus:hover")) {
    try {
      const text = await (await fetch(location.href)).text();
      const page = new DOMParser().parseFromString(text, "text/html");
      const error = page.querySelector("#error .error");
      if (!error) renew(page.querySelector("main"));
      busy.textContent = error?.textContent ?? "";
    } catch {
      busy.textContent = "The explorer does not answer, so this may be out of date.";
    }
  }
  setTimeout(keepUp, Math.max(3000, 4 * (performance.now() - began)));
}
setTimeout(keepUp, 3000);
