// adbandit: fills each <div data-adbandit="PLACEMENT"> with an ad. It stores nothing in the browser.
(() => {
  "use strict";

  const SLOT_SELECTOR = "[data-adbandit]";
  const CONTEXT_PREFIX = "data-context-";
  const PLACEMENT_ID_PATTERN = /^[a-z\d][\w.-]{0,63}$/i;
  const MAX_BATCH_SLOTS = 50;
  const DEFAULT_TIMEOUT_MS = 3000;
  const VIEW_DURATION_MS = 1000;
  const VIEW_AREA_FRACTION = 0.5;
  const POLL_INTERVAL_MS = 100;
  const DEFAULT_CSS = `@layer adbandit {
    .adbandit-ad { display: block; color: inherit; text-decoration: none }
    .adbandit-ad { width: fit-content; overflow-wrap: anywhere }
    .adbandit-image { display: block; max-width: 100%; margin-bottom: .4em }
    .adbandit-label { font-size: .75em; opacity: .75 }
    .adbandit-title { font-weight: bold }
  }`;

  let script = document.currentScript ?? findModuleScript();
  // A second copy delegates to the first, so that one registry covers all slots of the page.
  if (window.adbandit?.useScript) return window.adbandit.useScript(script);

  const slotsByElement = new WeakMap();
  const connectedSlots = new Set();
  const lastRequestByPlacement = new Map();
  const mutationObserver = new MutationObserver(handleMutations);
  let pollTimer, defaultStyleSheet;

  // Slot lifecycle

  /** Fills the new slots in or at `root`. Resolves when each rendered one is filled or empty. */
  function fill(root = document) {
    return fillElements(findSlotElements(root));
  }

  async function fillElements(elements) {
    // A prerendered page may never be displayed.
    if (document.prerendering) await waitForEvent("prerenderingchange");
    const slots = elements.map(registerSlot);
    schedulePoll();
    await requestAds(slots.filter((slot) => !slot.state && isRenderedWhenFilled(slot.element)));
  }

  function findSlotElements(root) {
    const descendants = [...(root.querySelectorAll?.(SLOT_SELECTOR) ?? [])];
    return root.matches?.(SLOT_SELECTOR) ? [root, ...descendants] : descendants;
  }

  function registerSlot(element) {
    const placement = element.dataset.adbandit || "default";
    let slot = slotsByElement.get(element);
    if (slot?.placement !== placement || slot.state !== element.dataset.adbanditState) {
      resetElement(element);
      slot = { element, placement, adNodes: [] };
      slotsByElement.set(element, slot);
    }
    if (element.isConnected) {
      connectedSlots.add(slot);
      observeMutations(element.getRootNode());
    }
    return slot;
  }

  /** Removes the ad of a previous placement, or one that was restored from saved HTML. */
  function resetElement(element) {
    const slot = slotsByElement.get(element);
    if (slot) releaseSlot(slot);
    if (slot?.adNodes.some((node) => node.parentNode === element)) {
      element.replaceChildren(...slot.fallbackNodes);
    } else if (element.dataset.adbanditState) {
      findDefaultAd(element)?.remove();
    }
    slotsByElement.delete(element);
    delete element.dataset.adbanditState;
  }

  function releaseSlot(slot) {
    connectedSlots.delete(slot);
    slot.viewTracker?.suspend();
  }

  function setState(slot, state) {
    slot.state = slot.element.dataset.adbanditState = state;
  }

  function observeMutations(root) {
    mutationObserver.observe(root, { subtree: true, childList: true, attributeFilter: ["data-adbandit"] });
  }

  /** Follows slots that a framework removes, reattaches, restores or assigns another placement. */
  function handleMutations(mutations) {
    for (const slot of connectedSlots) if (!slot.element.isConnected) releaseSlot(slot);
    const elements = new Set();
    for (const { type, target, addedNodes } of mutations) {
      if (type === "attributes" && !target.matches(SLOT_SELECTOR)) resetElement(target);
      for (const node of type === "attributes" ? [target] : addedNodes) {
        for (const element of findSlotElements(node)) {
          if (slotsByElement.has(element) || element.dataset.adbanditState) elements.add(element);
        }
      }
    }
    if (elements.size) fillElements([...elements]);
  }

  // No event reports a change of display, visibility or opacity, so these are polled while any
  // slot waits for its request or its view.
  function schedulePoll() {
    pollTimer ??= setTimeout(() => {
      pollTimer = undefined;
      pollSlots();
    }, POLL_INTERVAL_MS);
  }

  function pollSlots() {
    const waitingSlots = [...connectedSlots].filter((slot) => !slot.state || slot.viewTracker);
    for (const slot of waitingSlots) slot.viewTracker?.update();
    requestAds(waitingSlots.filter((slot) => !slot.state && isRendered(slot.element)));
    if (waitingSlots.length) schedulePoll();
  }

  function isRendered(element) {
    const parent = element.parentElement ?? element.parentNode?.host;
    if (parent && getComputedStyle(element).display === "contents") return isRendered(parent);
    return element.checkVisibility?.() ?? element.getClientRects().length > 0;
  }

  /** Also accepts a slot that the page hides only while it is `:empty` or not yet `filled`. */
  function isRenderedWhenFilled(element) {
    if (isRendered(element)) return true;
    const probe = element.appendChild(document.createElement("div"));
    element.dataset.adbanditState = "filled";
    const isProbeRendered = isRendered(probe);
    delete element.dataset.adbanditState;
    probe.remove();
    return isProbeRendered;
  }

  // Requests

  /** Sends one batch for each combination of user and segment. */
  async function requestAds(slots) {
    const slotsByVisitor = new Map();
    for (const slot of slots) {
      if (!PLACEMENT_ID_PATTERN.test(slot.placement)) {
        // The service would reject the whole batch.
        markEmpty(slot, { reason: "unavailable", detail: "data-adbandit is not a valid placement id" });
        continue;
      }
      setState(slot, "loading");
      const user = slot.element.dataset.user || script.dataset.user;
      const segment = slot.element.dataset.segment ?? script.dataset.segment;
      const visitorJson = JSON.stringify({ user, segment });
      slotsByVisitor.set(visitorJson, [...(slotsByVisitor.get(visitorJson) ?? []), slot]);
    }
    const requests = [];
    for (const [visitorJson, group] of slotsByVisitor) {
      while (group.length) {
        requests.push(enqueueBatch(group.splice(0, MAX_BATCH_SLOTS), JSON.parse(visitorJson)));
      }
    }
    await Promise.all(requests);
  }

  /** Batches that share a placement run in sequence, so that each can exclude the earlier ads. */
  async function enqueueBatch(slots, visitor) {
    const earlierRequests = slots.map((slot) => lastRequestByPlacement.get(slot.placement));
    const request = Promise.all(earlierRequests).then(() => fetchDecisions(slots, visitor));
    for (const slot of slots) lastRequestByPlacement.set(slot.placement, request);
    await request;
    await Promise.all(slots.map(renderSlot));
  }

  /** Sets `slot.decision` on each of `slots`. Never rejects. */
  async function fetchDecisions(slots, visitor) {
    const controller = new AbortController();
    setTimeout(() => controller.abort(), Number(script.dataset.timeoutMs) || DEFAULT_TIMEOUT_MS);
    // A CORS rejection is indistinguishable from a network error.
    const hint = `is the service up, and is ${location.origin} in the placement's origins?`;
    // A text/plain body avoids a CORS preflight.
    const options = { body: JSON.stringify({ ...buildBatch(slots), ...visitor }), signal: controller.signal };
    const result = await sendPost("choose/batch", options)
      .then((response) => response.json())
      .catch((error) => ({ detail: `${error}; ${hint}` }));
    slots.forEach((slot, index) => {
      slot.decision = result?.decisions?.[index] ?? { reason: "unavailable", detail: result?.detail };
    });
  }

  function buildBatch(slots) {
    const parseIds = (text) => text?.split(/[\s,]+/).filter(Boolean);
    const omitIfEmpty = (ids) => (ids.length ? ids : undefined);
    // The batch's `exclude` applies to every slot, so a single placement's list is sent only once.
    const hasOnePlacement = slots.every((slot) => slot.placement === slots[0].placement);
    return {
      context: readContext(script),
      exclude: omitIfEmpty(hasOnePlacement ? listAdsOnPage(slots[0].placement) : []),
      slots: slots.map(({ element, placement }) => ({
        placement,
        context: readContext(element),
        include: parseIds(element.dataset.include),
        exclude: omitIfEmpty([
          ...(parseIds(element.dataset.exclude) ?? []),
          ...(hasOnePlacement ? [] : listAdsOnPage(placement)),
        ]),
      })),
    };
  }

  function listAdsOnPage(placement) {
    return [...connectedSlots]
      .filter((slot) => slot.placement === placement && slot.decision?.ad_id)
      .map((slot) => slot.decision.ad_id);
  }

  /** Reads data-context-topic="a, b" as { topic: ["a", "b"] }. */
  function readContext(element) {
    const entries = [...element.attributes]
      .filter(({ name }) => name.startsWith(CONTEXT_PREFIX))
      .map(({ name, value }) => [
        name.slice(CONTEXT_PREFIX.length),
        value.split(",").map((item) => item.trim()).filter(Boolean),
      ])
      .filter(([, values]) => values.length);
    return entries.length ? Object.fromEntries(entries) : undefined;
  }

  /** Records a click that does not go through `click_url`. Resolves to whether it was delivered. */
  function reportClick(decision) {
    return sendEvent(`click/${decision.decision_id}`);
  }

  function sendEvent(path) {
    return sendPost(path, { keepalive: true }).then((response) => response.ok, () => false);
  }

  async function sendPost(path, options) {
    return fetch(buildUrl(path), { method: "POST", credentials: "omit", ...options });
  }

  /** URLs are relative to the script's own, so they are correct behind any proxy. */
  function buildUrl(path) {
    const baseUrl = script.dataset.service?.replace(/\/*$/, "/") ?? script.src;
    return new URL(path, new URL(baseUrl, location)).href;
  }

  // Rendering

  async function renderSlot(slot) {
    const { element, decision } = slot;
    const isSuperseded = () => slotsByElement.get(element) !== slot;
    if (isSuperseded()) return;
    if (!decision.decision_id) return markEmpty(slot, decision);
    if (decision.click_url) decision.click_url = buildUrl(`click/${decision.decision_id}`);
    decision.view_url = buildUrl(`view/${decision.decision_id}`);

    slot.fallbackNodes = [...element.childNodes];
    const fallbackHtml = element.innerHTML;
    // A listener may render later, or fail to: until the content changes there is no ad to view.
    let findAd = () => (element.shadowRoot || element.innerHTML !== fallbackHtml ? element : null);
    if (!delegateRendering(slot)) {
      const ad = await createAd(decision);
      if (isSuperseded()) return;
      const detail = `${decision.ad_id} has no title, text or working image`;
      if (!ad) return markEmpty(slot, { ...decision, reason: "nothing_to_draw", detail });
      installDefaultStyles(element.getRootNode());
      element.replaceChildren(ad);
      findAd = () => findDefaultAd(element);
    }
    slot.adNodes = [...element.childNodes].filter((node) => !slot.fallbackNodes.includes(node));
    setState(slot, "filled");
    slot.viewTracker = createViewTracker(findAd, () => reportView(slot));
    schedulePoll();
  }

  /** Returns whether a listener took over: it called preventDefault() and did not throw. */
  function delegateRendering(slot) {
    let hasThrown = false;
    const recordError = () => (hasThrown = true);
    window.addEventListener("error", recordError);
    const isCanceled = !dispatchSlotEvent(slot, "render", slot.decision);
    window.removeEventListener("error", recordError);
    return isCanceled && !hasThrown;
  }

  function markEmpty(slot, decision) {
    setState(slot, "empty");
    if (decision.detail) console.warn(`adbandit: ${slot.placement}: ${decision.detail}`);
    dispatchSlotEvent(slot, "empty", decision);
  }

  /** Resolves to the ad's element, or to null if the creative has nothing to display. */
  async function createAd({ creative: { title, text, image, data }, click_url }) {
    const label = script.dataset.label || "Ad";
    // Speculation rules, such as WordPress's, exempt nofollow links from prefetching.
    const link = { href: click_url, target: "_blank", rel: "sponsored nofollow noopener" };
    const ad = click_url ? createPart("a", "ad", link) : createPart("div", "ad");
    ad.append(createPart("div", "label", { textContent: label }));
    if (/^https?:/i.test(image)) {
      const imageElement = createPart("img", "image", { alt: data?.alt ?? (title || text || label), src: image });
      ad.append(imageElement);
      const decoding = imageElement.decode().catch(() => imageElement.remove());
      if (!title && !text) await decoding;
    }
    if (title) ad.append(createPart("div", "title", { textContent: title }));
    if (text) ad.append(createPart("div", "text", { textContent: text }));
    return ad.children.length > 1 ? ad : null;
  }

  function createPart(tagName, partName, properties) {
    return Object.assign(document.createElement(tagName), { className: `adbandit-${partName}` }, properties);
  }

  function findDefaultAd(element) {
    return element.querySelector(":scope > .adbandit-ad");
  }

  function installDefaultStyles(root) {
    if (!root.adoptedStyleSheets) return;
    // Unlike <style>, an adopted sheet is allowed by every Content Security Policy.
    if (!defaultStyleSheet) (defaultStyleSheet = new CSSStyleSheet()).replaceSync(DEFAULT_CSS);
    if (!root.adoptedStyleSheets.includes(defaultStyleSheet)) {
      root.adoptedStyleSheets = [defaultStyleSheet, ...root.adoptedStyleSheets];
    }
    // Adopted sheets come last, so the page's layers win only if ours is declared before them.
    if (!root.querySelector(".adbandit-layer") && [...root.styleSheets].some(mayDeclareLayers)) {
      const properties = { textContent: "@layer adbandit;", nonce: script.nonce };
      (root.head ?? root).prepend(createPart("style", "layer", properties));
    }
  }

  function mayDeclareLayers(styleSheet) {
    try {
      return [...styleSheet.cssRules].some((rule) => /Layer|Import/.test(rule.constructor.name));
    } catch {
      return true; // The rules of a cross-origin sheet are unreadable.
    }
  }

  // Viewability

  /** Calls `onView` once the element from `findAd` has been viewable for VIEW_DURATION_MS. */
  function createViewTracker(findAd, onView) {
    let target, isInViewport, viewTimer;
    // An ad larger than the viewport becomes viewable at a ratio below VIEW_AREA_FRACTION.
    const threshold = Array.from({ length: 51 }, (_, index) => index / 50);
    const observer = new IntersectionObserver((entries) => {
      isInViewport = hasViewableArea(entries.pop());
      update();
    }, { threshold });

    function update() {
      const box = findFirstBox(findAd());
      if (box !== target) {
        suspend();
        if ((target = box)) observer.observe(target);
      }
      const options = { opacityProperty: true, visibilityProperty: true };
      if (isInViewport && !document.hidden && (target.checkVisibility?.(options) ?? true)) {
        viewTimer ??= setTimeout(onView, VIEW_DURATION_MS);
      } else {
        viewTimer = void clearTimeout(viewTimer);
      }
    }

    function suspend() {
      observer.takeRecords();
      observer.disconnect();
      clearTimeout(viewTimer);
      target = isInViewport = viewTimer = undefined;
    }

    return { update, suspend };
  }

  /** Descends through elements that have no area, such as those with `display: contents`. */
  function findFirstBox(element) {
    if (!element) return undefined;
    const { width, height } = element.getBoundingClientRect();
    return width && height ? element : [...element.children].map(findFirstBox).find(Boolean);
  }

  function hasViewableArea({ boundingClientRect: ad, intersectionRect: visible }) {
    const maxVisibleArea = Math.min(ad.width, innerWidth) * Math.min(ad.height, innerHeight);
    return maxVisibleArea > 0 && visible.width * visible.height >= VIEW_AREA_FRACTION * maxVisibleArea;
  }

  function reportView(slot) {
    slot.viewTracker.suspend();
    slot.viewTracker = undefined;
    sendEvent(`view/${slot.decision.decision_id}`);
    dispatchSlotEvent(slot, "view", slot.decision);
  }

  // Events and startup

  /** Returns false if a listener called preventDefault(). */
  function dispatchSlotEvent({ element }, name, detail) {
    return element.dispatchEvent(new CustomEvent(`adbandit:${name}`, { detail, bubbles: true, cancelable: true }));
  }

  function waitForEvent(name) {
    return new Promise((resolve) => document.addEventListener(name, resolve, { once: true }));
  }

  /** A module has no currentScript, and import.meta is a syntax error in a classic script. */
  function findModuleScript() {
    const src = new Error().stack.match(/(https?:\/\/.+):\d+:\d+/)?.[1];
    const element = [...document.scripts].findLast((candidate) => candidate.src === src);
    return element ?? { src, dataset: {}, attributes: [] };
  }

  /** Takes the settings from the attributes of `scriptElement`, and fills the document. */
  async function useScript(scriptElement) {
    script = scriptElement;
    if (document.readyState === "loading") await waitForEvent("DOMContentLoaded");
    await fill();
  }

  window.adbandit = { fill, reportClick, useScript };
  observeMutations(document);
  document.addEventListener("visibilitychange", pollSlots);
  useScript(script);
})();
